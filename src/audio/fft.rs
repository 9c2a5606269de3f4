//! Fourier transforms of real signals.

use std::sync::Arc;

use realfft::{ComplexToReal, RealFftPlanner, RealToComplex};

pub type Complex = realfft::num_complex::Complex<f32>;

/// The transforms of one even length. They hold no state, so all calls share them.
pub struct Fft {
    forward: Arc<dyn RealToComplex<f32>>,
    inverse: Arc<dyn ComplexToReal<f32>>,
}

impl Fft {
    pub fn new(length: usize) -> Self {
        let mut planner = RealFftPlanner::new();
        Self { forward: planner.plan_fft_forward(length), inverse: planner.plan_fft_inverse(length) }
    }

    /// Fewer samples than the length are followed by zeros.
    pub fn forward(&self, samples: &[f32]) -> Vec<Complex> {
        let (mut padded, mut spectrum) = (self.forward.make_input_vec(), self.forward.make_output_vec());
        padded[..samples.len()].copy_from_slice(samples);
        self.forward.process(&mut padded, &mut spectrum).expect("the sizes are the transform's own");
        spectrum
    }

    /// Undoes `forward`, scale included.
    pub fn inverse(&self, mut spectrum: Vec<Complex>) -> Vec<f32> {
        let mut samples = self.inverse.make_output_vec();
        // A real signal has no phase at either end of its spectrum.
        (spectrum[0].im, spectrum[samples.len() / 2].im) = (0.0, 0.0);
        self.inverse.process(&mut spectrum, &mut samples).expect("the sizes are the transform's own");
        let scale = 1.0 / samples.len() as f32;
        samples.iter_mut().for_each(|sample| *sample *= scale);
        samples
    }
}
