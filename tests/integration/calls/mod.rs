//! Everything between the phone and the model.

mod audio;
mod bad_input;
mod bad_lines;
mod commands;
mod engine;
mod peers;
mod rig;
mod service;
mod signals;
mod sim;
mod turns;
mod twilio;
