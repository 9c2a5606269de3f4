use std::process::ExitCode;

fn main() -> ExitCode {
    match moshi_bridge::cli::run() {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            eprintln!("error: {error:#}");
            ExitCode::FAILURE
        }
    }
}
