//! Memory that costs nothing until it is touched, and that threads write in disjoint parts.

use std::marker::PhantomData;

use anyhow::{Context, Result, ensure};
use bytemuck::Pod;
use memmap2::{MmapMut, MmapOptions, MmapRaw};
use sysinfo::{MemoryRefreshKind, ProcessRefreshKind, ProcessesToUpdate, RefreshKind, System};

/// Zeroed pages, which the system commits on first use.
pub fn pages(bytes: usize) -> Result<MmapMut> {
    (MmapOptions::new().len(bytes).no_reserve_swap().map_anon())
        .with_context(|| format!("cannot reserve {} MB of memory; free some, or lower --max-calls", bytes / 1_000_000))
}

/// Pages for data that is read from end to end.
pub fn streamed_pages(bytes: usize) -> Result<MmapMut> {
    let pages = pages(bytes)?;
    // Only a hint: small pages work too, with more TLB misses.
    #[cfg(target_os = "linux")]
    let _ = pages.advise(memmap2::Advice::HugePage);
    Ok(pages)
}

/// The bytes that this process can still use without swapping or passing its container's limit.
pub fn available() -> usize {
    let system =
        System::new_with_specifics(RefreshKind::nothing().with_memory(MemoryRefreshKind::nothing().with_ram()));
    // A container's own count of free memory leaves out the file cache, which the system gives back when asked.
    let in_container = system.cgroup_limits().map_or(u64::MAX, |limits| limits.total_memory.saturating_sub(limits.rss));
    usize::try_from(system.available_memory().min(in_container)).unwrap_or(usize::MAX)
}

/// Refuses weights that cannot fit, since the system would grant their pages and then kill the process. What the
/// process holds already counts as room: that is mostly the same weights in the form that these replace.
pub fn ensure_room_for_weights(bytes: usize) -> Result<()> {
    let room = available().saturating_add(resident().unwrap_or(0));
    ensure!(
        bytes <= room,
        "the weights need {} MB of memory and {} MB is left; free some, or choose smaller --weights",
        bytes.div_ceil(1_000_000),
        room / 1_000_000
    );
    Ok(())
}

fn resident() -> Option<usize> {
    let (mut system, own) = (System::new(), sysinfo::get_current_pid().ok()?);
    let wanted = ProcessRefreshKind::nothing().without_tasks().with_memory();
    system.refresh_processes_specifics(ProcessesToUpdate::Some(&[own]), false, wanted);
    system.process(own)?.memory().try_into().ok()
}

/// Equal lines of `T`: one for each row of a batch, or for each slot.
pub struct Grid<T> {
    pages: MmapRaw,
    lines: usize,
    width: usize,
    element: PhantomData<T>,
}

impl<T: Pod> Grid<T> {
    pub fn new(lines: usize, width: usize) -> Result<Self> {
        let pages = pages(lines.saturating_mul(width).saturating_mul(size_of::<T>()))?.into();
        Ok(Self { pages, lines, width, element: PhantomData })
    }

    pub fn line_bytes(&self) -> usize {
        self.width * size_of::<T>()
    }

    /// Starts again with so many lines of zeros.
    pub fn reset(&mut self, lines: usize) -> Result<()> {
        *self = Self::new(lines, self.width)?;
        Ok(())
    }

    /// # Safety
    /// Nothing may write these elements while the result lives.
    #[inline(always)]
    pub unsafe fn part(&self, line: usize, start: usize, len: usize) -> &[T] {
        // SAFETY: `locate` checks the bounds, and the caller rules out writers.
        unsafe { &*self.locate(line, start, len) }
    }

    /// # Safety
    /// Nothing else may read or write these elements while the result lives.
    #[inline(always)]
    #[expect(clippy::mut_from_ref, reason = "threads share the grid and write disjoint parts")]
    pub unsafe fn part_mut(&self, line: usize, start: usize, len: usize) -> &mut [T] {
        // SAFETY: `locate` checks the bounds, and the caller rules out other users.
        unsafe { &mut *self.locate(line, start, len) }
    }

    pub fn line(&mut self, line: usize) -> &mut [T] {
        // SAFETY: the whole grid is borrowed exclusively.
        unsafe { self.part_mut(line, 0, self.width) }
    }

    #[inline(always)]
    fn locate(&self, line: usize, start: usize, len: usize) -> *mut [T] {
        assert!(line < self.lines && start <= self.width && len <= self.width - start, "a part lies inside its grid");
        let first = self.pages.as_mut_ptr().cast::<T>().wrapping_add(line * self.width + start);
        std::ptr::slice_from_raw_parts_mut(first, len)
    }
}
