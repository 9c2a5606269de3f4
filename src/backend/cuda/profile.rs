//! Times each kind of kernel apart from the rest.

use std::time::Instant;

use anyhow::Result;

use super::call::Call;
use super::device::{Address, Start};
use super::graphs::{Fusion, Loaded};
use crate::backend::{KernelTime, Profile, Row};

/// Several times any L2.
const COPY_BYTES: usize = 256 << 20;
const REPEATS: usize = 7;

pub struct Profiler {
    scratch: Address,
}

impl Profiler {
    pub fn new(loaded: &mut Loaded) -> Result<Self> {
        Ok(Self { scratch: loaded.device.allocate(2 * COPY_BYTES)? })
    }

    /// Each entry is the time of a graph of just those launches, from a cold cache.
    pub fn profile(&self, loaded: &mut Loaded, rows: &[Row]) -> Result<Profile> {
        let (mut kernels, mut stages) = (Vec::new(), Vec::new());
        for index in 0..loaded.program.stages.len() {
            let stage = &loaded.program.stages[index];
            let positions: Vec<usize> =
                rows.iter().filter_map(|row| row.positions[stage.clock].try_into().ok()).collect();
            let work: Vec<_> = stage.ops.iter().map(|op| (op.name(), op.bytes_read(&positions))).collect();
            let (stage, bytes) = (stage.name, work.iter().map(|(_, bytes)| bytes).sum());
            let (separate, fused) = (loaded.separate(index, rows.len()), loaded.fused(index, rows.len())?);
            let runs_fused = fused.is_some() && Fusion::fastest_on(&loaded.properties) == Fusion::On;
            let mut time = |name, calls: &[Call], bytes| {
                let seconds = self.time(loaded, calls, rows)?;
                anyhow::Ok(KernelTime { stage, name, launches: calls.len(), seconds, bytes })
            };
            stages.push(time("graph", &separate, bytes)?);
            if let Some(fused) = fused {
                let in_order: Vec<_> =
                    separate.iter().map(|call| Call { start: Start::InOrder, ..call.clone() }).collect();
                stages.extend([time("graph, no overlap", &in_order, bytes)?, time("fused", &[fused], bytes)?]);
            }
            if runs_fused {
                kernels.extend(stages.last().cloned());
                continue;
            }
            for (name, calls, bytes) in group_by_name(separate, work) {
                kernels.push(time(name, &calls, bytes)?);
            }
        }
        Ok(Profile { copy_bandwidth: self.copy_bandwidth(loaded)?, kernels, stages })
    }

    /// The median, in seconds.
    fn time(&self, loaded: &mut Loaded, calls: &[Call], rows: &[Row]) -> Result<f64> {
        let table = loaded.program.buffers.row_table(rows.len());
        let graph = loaded.record(calls, table, 0)?;
        let mut times = Vec::new();
        for _ in 0..REPEATS {
            loaded.device.upload(table, bytemuck::cast_slice(rows))?;
            self.copy(loaded)?;
            times.push(loaded.device.time(graph)?);
        }
        times.sort();
        Ok(times[REPEATS / 2].as_secs_f64())
    }

    fn copy(&self, loaded: &mut Loaded) -> Result<()> {
        loaded.device.copy(self.scratch, self.scratch + COPY_BYTES as u64, COPY_BYTES)
    }

    fn copy_bandwidth(&self, loaded: &mut Loaded) -> Result<f64> {
        const COPIES: usize = 100;
        let start = Instant::now();
        for _ in 0..COPIES {
            self.copy(loaded)?;
        }
        loaded.device.download(self.scratch, &mut [0; 4])?;
        Ok((2 * COPIES * COPY_BYTES) as f64 / start.elapsed().as_secs_f64())
    }
}

/// Each name's calls and bytes, in order of first appearance.
fn group_by_name(calls: Vec<Call>, work: Vec<(&'static str, usize)>) -> Vec<(&'static str, Vec<Call>, usize)> {
    let mut groups: Vec<(&'static str, Vec<Call>, usize)> = Vec::new();
    for (call, (name, bytes)) in calls.into_iter().zip(work) {
        match groups.iter_mut().find(|group| group.0 == name) {
            Some((_, calls, total)) => {
                calls.push(call);
                *total += bytes;
            }
            None => groups.push((name, vec![call], bytes)),
        }
    }
    groups
}
