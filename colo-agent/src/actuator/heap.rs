//! Gives the kernel back what the agent has freed.
//!
//! Reading the kernel's BTF, or a crowd of cgroups, takes tens of megabytes for a moment. glibc
//! keeps them, and the agent's memory is locked, so they would be lost to the node for good. Other
//! allocators unmap what is freed.

use crate::kernel::memory;

/// Less than this is not worth a walk over the heap.
const WORTH_IT: u64 = 512 << 10;

#[derive(Default)]
pub(crate) struct Heap {
    /// What was resident and not in use after the last trim: stacks, and parts of pages.
    overhead: u64,
}

impl Heap {
    /// Call it before any thread starts. A thread would get a heap of its own, and the end of such a
    /// heap is never given back while it is locked.
    pub(crate) fn share_between_threads() {
        #[cfg(target_env = "gnu")]
        // SAFETY: the call takes no pointer.
        unsafe {
            libc::mallopt(libc::M_ARENA_MAX, 1);
        }
    }

    pub(crate) fn trim(&mut self) {
        let Some(now) = unused() else { return };
        self.overhead = self.overhead.min(now);
        if now > self.overhead + WORTH_IT {
            super::resident::with_heap_unlocked(|| {
                #[cfg(target_env = "gnu")]
                // SAFETY: the call takes no pointer, and touches only memory that is free.
                unsafe {
                    libc::malloc_trim(0);
                }
            });
            self.overhead = unused().unwrap_or(now);
        }
    }
}

/// Anonymous memory that is resident, and not allocated.
fn unused() -> Option<u64> {
    let allocated = allocated()?;
    Some(memory::agents_own()?.saturating_sub(allocated))
}

/// `mallinfo2` would need glibc 2.33. This one's figures hold up to 2 GiB.
#[cfg(target_env = "gnu")]
fn allocated() -> Option<u64> {
    // SAFETY: the call takes no pointer.
    let heap = unsafe { libc::mallinfo() };
    heap.uordblks.checked_add(heap.hblkhd)?.try_into().ok()
}

#[cfg(not(target_env = "gnu"))]
fn allocated() -> Option<u64> {
    None
}
