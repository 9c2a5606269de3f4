//! Between the line's 8 kHz and the model's 24 kHz, and from any file's rate.

use anyhow::Result;
use rubato::audioadapter_buffers::direct::InterleavedSlice;
use rubato::{Fft, FixedSync, Resampler as _, WindowFunction};

/// Converts one stream, 20 ms at a time. It keeps its state for the whole call: a restart would click.
pub struct Resampler(Fft<f32>);

impl Resampler {
    /// Both rates are multiples of 200 Hz, so that every 20 ms gives the same number of samples.
    pub fn new(from: usize, to: usize) -> Self {
        // Four sub-chunks cut the delay to 2.5 ms. With so short a filter only Hann keeps 3.4 kHz flat.
        let fft = Fft::new_custom(from, to, from / 50, 4, 1, WindowFunction::Hann, FixedSync::Input);
        Self(fft.expect("the rates are not zero"))
    }

    /// `input` and `output` last equally long, a multiple of 20 ms.
    pub fn process(&mut self, input: &[f32], output: &mut [f32]) {
        let (taken, given) = (self.0.input_frames_next(), self.0.output_frames_next());
        for (input, output) in input.chunks_exact(taken).zip(output.chunks_exact_mut(given)) {
            let input = InterleavedSlice::new(input, 1, taken).expect("a whole chunk");
            let mut output = InterleavedSlice::new_mut(output, 1, given).expect("a whole chunk");
            self.0.process_into_buffer(&input, &mut output, None).expect("the sizes are the resampler's own");
        }
    }
}

/// Converts a whole clip, with no delay.
pub fn resample_clip(samples: Vec<f32>, from: usize, to: usize) -> Result<Vec<f32>> {
    if from == to {
        return Ok(samples);
    }
    let mut fft = Fft::<f32>::new(from, to, 4096, 1, FixedSync::Input)?;
    Ok(fft.process_all(&InterleavedSlice::new(&samples, 1, samples.len())?, samples.len(), None)?.take_data())
}
