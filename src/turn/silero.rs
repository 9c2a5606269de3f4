//! Silero's voice activity model at 8 kHz, run by tract.

use std::cell::RefCell;
use std::mem::ManuallyDrop;
use std::sync::{Arc, LazyLock};

use rand::rngs::StdRng;
use rand::{RngExt, SeedableRng};
use tract_onnx::pb::{TensorProto, tensor_proto::DataType};
use tract_onnx::prelude::*;

use crate::audio::LINE_RATE;

/// 32 ms.
pub const CHUNK: usize = 256;
/// The model sees this much of the previous chunk in front of each one.
const OVERLAP: usize = 32;
const STATE_SHAPE: [usize; 3] = [2, 1, 128];

static PLAN: LazyLock<Arc<TypedSimplePlan>> = LazyLock::new(|| plan().expect("the embedded model loads"));

/// The network's memory after a second of hiss at -70 dBFS. From a blank memory, or after digital silence, it can be
/// half a second late on speech that starts loud.
static QUIET_LINE: LazyLock<Arc<Tensor>> = LazyLock::new(|| {
    let state = Tensor::zero::<f32>(&STATE_SHAPE).expect("a small tensor").into();
    let (mut silero, mut random) = (Silero { input: [0.0; OVERLAP + CHUNK], state }, StdRng::seed_from_u64(0));
    for _ in 0..LINE_RATE / CHUNK {
        silero.speech_probability(&std::array::from_fn(|_| random.random_range(-5.5e-4..5.5e-4)));
    }
    silero.state.into_arc_tensor()
});

thread_local! {
    /// Scratch space only: a call's memory is the state tensor that it passes in. It is never dropped, because its
    /// destructor uses tract's own thread-locals, which may have gone first.
    static RUNNER: RefCell<ManuallyDrop<TypedSimpleState>> =
        RefCell::new(ManuallyDrop::new(PLAN.spawn().expect("the embedded model runs")));
}

/// One stream's memory.
pub struct Silero {
    input: [f32; OVERLAP + CHUNK],
    state: TValue,
}

impl Default for Silero {
    /// As if it had been listening to a quiet line.
    fn default() -> Self {
        Self { input: [0.0; OVERLAP + CHUNK], state: QUIET_LINE.clone().into_tvalue() }
    }
}

impl Silero {
    /// Loads the model now, so that the first call does not wait for it.
    pub fn warm_up() {
        Self::default().speech_probability(&[0.0; CHUNK]);
    }

    pub fn speech_probability(&mut self, chunk: &[f32; CHUNK]) -> f32 {
        self.input.copy_within(CHUNK.., 0);
        self.input[OVERLAP..].copy_from_slice(chunk);
        self.run().expect("the shapes are fixed")
    }

    fn run(&mut self) -> TractResult<f32> {
        let input = Tensor::from_shape(&[1, OVERLAP + CHUNK], &self.input)?;
        let mut outputs = RUNNER.with_borrow_mut(|runner| runner.run(tvec![input.into(), self.state.clone()]))?;
        self.state = outputs.remove(1);
        outputs[0].cast_to_scalar()
    }
}

fn plan() -> TractResult<Arc<TypedSimplePlan>> {
    let onnx = tract_onnx::onnx();
    let mut proto = onnx.proto_model_for_read(&mut &include_bytes!("../../models/silero/silero_vad.onnx")[..])?;
    // With the rate a constant, the branch on it folds away and the model runs twenty times faster.
    let graph = proto.graph.as_mut().expect("the model has a graph");
    graph.input.retain(|input| input.name != "sr");
    let (data_type, int64_data) = (DataType::Int64 as i32, vec![LINE_RATE as i64]);
    graph.initializer.push(TensorProto { name: "sr".into(), data_type, int64_data, ..Default::default() });
    onnx.model_for_proto_model(&proto)?
        .with_input_fact(0, f32::fact([1, OVERLAP + CHUNK]).into())?
        .with_input_fact(1, f32::fact(STATE_SHAPE).into())?
        .into_optimized()?
        .into_runnable()
}
