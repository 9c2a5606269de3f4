//! A fixed number of threads that answer every call's questions, so that endpointing cannot starve the audio.

use std::num::NonZeroUsize;
use std::sync::mpsc::{Receiver, SyncSender, sync_channel};
use std::sync::{Arc, Mutex};

use anyhow::Result;
use tokio::sync::oneshot;

type Job = (Vec<f32>, oneshot::Sender<f32>);

/// Its threads end when it is dropped.
pub struct Pool(SyncSender<Job>);

impl Pool {
    /// `judge` gives the probability that a turn is complete.
    pub fn start(threads: NonZeroUsize, judge: impl Fn(&[f32]) -> Result<f32> + Send + Sync + 'static) -> Result<Self> {
        // A question that waited behind more than one other would be answered too late.
        let (sender, receiver) = sync_channel(threads.get());
        let shared = Arc::new((Mutex::new(receiver), judge));
        for index in 0..threads.get() {
            let shared = shared.clone();
            std::thread::Builder::new().name(format!("endpoint-{index}")).spawn(move || work(&shared.0, &shared.1))?;
        }
        Ok(Self(sender))
    }

    /// `None` if the pool is full. Dropping the receiver withdraws the question.
    pub fn ask(&self, audio: Vec<f32>) -> Option<oneshot::Receiver<f32>> {
        let (sender, receiver) = oneshot::channel();
        self.0.try_send((audio, sender)).ok().map(|()| receiver)
    }
}

fn work(jobs: &Mutex<Receiver<Job>>, judge: impl Fn(&[f32]) -> Result<f32>) {
    let next = || jobs.lock().ok()?.recv().ok();
    for (audio, answer) in std::iter::from_fn(next).filter(|(_, answer)| !answer.is_closed()) {
        match judge(&audio) {
            Ok(probability) => _ = answer.send(probability),
            Err(error) => tracing::warn!("cannot judge a turn: {error:#}"),
        }
    }
}
