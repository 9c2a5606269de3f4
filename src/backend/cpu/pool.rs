//! Threads that share out the items of one job at a time. Running a job allocates nothing.
//!
//! The caller works too, and waits only for items that another thread has begun. So a worker that the system is slow
//! to schedule costs its share of the speed, and never holds a job up by being absent.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::atomic::Ordering::{AcqRel, Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicBool, AtomicPtr, AtomicUsize};
use std::sync::{Arc, Condvar, Mutex, PoisonError};
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};

use anyhow::{Context, Result};

/// How long a thread spins before it sleeps: enough to span the serial work between two ops.
const PATIENCE: Duration = Duration::from_micros(100);
/// A job of fewer multiply-adds is over before a second thread can help.
const LEAST_SHARED_WORK: usize = 100_000;

pub struct Pool {
    board: Arc<Board>,
    workers: Vec<JoinHandle<()>>,
}

struct Job<'a> {
    items: usize,
    task: &'a (dyn Fn(usize) + Sync),
}

#[derive(Default)]
struct Board {
    /// Points to a live [`Job`] while any item is unfinished.
    job: AtomicPtr<()>,
    unclaimed: AtomicUsize,
    unfinished: AtomicUsize,
    panicked: AtomicBool,
    closing: AtomicBool,
    caller_asleep: Mutex<bool>,
    finished: Condvar,
}

impl Pool {
    /// `threads` counts the caller.
    pub fn new(threads: usize) -> Result<Self> {
        let mut pool = Self { board: Arc::default(), workers: Vec::new() };
        for index in 1..threads {
            let board = Arc::clone(&pool.board);
            let worker = thread::Builder::new().name(format!("cpu-{index}")).spawn(move || board.serve());
            pool.workers.push(worker.context("cannot start a thread for the CPU back end; raise the process limit")?);
        }
        Ok(pool)
    }

    pub fn threads(&self) -> usize {
        self.workers.len() + 1
    }

    /// Calls `task` once for each item. `work` is the rough count of multiply-adds in all of them.
    pub fn run(&mut self, items: usize, work: usize, task: &(dyn Fn(usize) + Sync)) {
        if items < 2 || work < LEAST_SHARED_WORK || self.workers.is_empty() {
            return (0..items).for_each(task);
        }
        let (board, job) = (&*self.board, Job { items, task });
        board.job.store((&raw const job).cast_mut().cast(), Relaxed);
        board.unfinished.store(items, Relaxed);
        board.unclaimed.store(items, Release);
        for worker in self.workers.iter().take(items - 1) {
            worker.thread().unpark();
        }
        board.work();
        board.wait_until_finished();
        assert!(!board.panicked.swap(false, Relaxed), "a CPU kernel panicked");
    }
}

impl Drop for Pool {
    fn drop(&mut self) {
        self.board.closing.store(true, Release);
        for worker in self.workers.drain(..) {
            worker.thread().unpark();
            let _ = worker.join();
        }
    }
}

impl Board {
    fn serve(&self) {
        while !self.closing.load(Acquire) {
            // Yielding matters when cores are short: the system may have put us on the caller's.
            if spin_until(|| self.unclaimed.load(Relaxed) > 0, thread::yield_now) {
                self.work()
            } else {
                thread::park()
            }
        }
    }

    fn work(&self) {
        while let Ok(unclaimed) = self.unclaimed.fetch_update(Acquire, Relaxed, |count| count.checked_sub(1)) {
            // SAFETY: the job was posted before the count that we claimed from, and `Pool::run` keeps it alive until
            // our item is finished.
            let job = unsafe { &*self.job.load(Relaxed).cast::<Job>() };
            if catch_unwind(AssertUnwindSafe(|| (job.task)(job.items - unclaimed))).is_err() {
                self.panicked.store(true, Relaxed);
            }
            if self.unfinished.fetch_sub(1, AcqRel) == 1
                && *self.caller_asleep.lock().unwrap_or_else(PoisonError::into_inner)
            {
                self.finished.notify_one();
            }
        }
    }

    /// Sleeping frees this core for a worker that lost its own in the middle of an item.
    fn wait_until_finished(&self) {
        let finished = || self.unfinished.load(Acquire) == 0;
        if !spin_until(finished, std::hint::spin_loop) {
            let mut asleep = self.caller_asleep.lock().unwrap_or_else(PoisonError::into_inner);
            *asleep = true;
            *self.finished.wait_while(asleep, |_| !finished()).unwrap_or_else(PoisonError::into_inner) = false;
        }
    }
}

/// Whether `ready` came true within [`PATIENCE`].
fn spin_until(ready: impl Fn() -> bool, pause: fn()) -> bool {
    let start = Instant::now();
    while !ready() {
        if start.elapsed() > PATIENCE {
            return false;
        }
        pause();
    }
    true
}
