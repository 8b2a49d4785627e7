//! Memory that is shared with the kernel.

use std::io;
use std::os::fd::BorrowedFd;
use std::ptr;

use rustix::mm::{self, Advice, MapFlags, ProtFlags};

const READ_WRITE: ProtFlags = ProtFlags::READ.union(ProtFlags::WRITE);

/// A page-aligned mapping that lasts until it is dropped.
pub struct Mapping {
    start: *mut u8,
    len: usize,
}

// SAFETY: a mapping belongs to no thread, and this type hands out only raw pointers into it.
unsafe impl Send for Mapping {}
// SAFETY: as for Send.
unsafe impl Sync for Mapping {}

impl Mapping {
    pub fn of(fd: BorrowedFd<'_>, offset: u64, len: usize) -> io::Result<Self> {
        // SAFETY: the kernel picks the address, so nothing is mapped over.
        let start = unsafe {
            mm::mmap(
                ptr::null_mut(),
                len,
                READ_WRITE,
                MapFlags::SHARED,
                fd,
                offset,
            )
        }?;
        let start = start.cast();
        Ok(Self { start, len })
    }

    pub fn zeroed(len: usize) -> io::Result<Self> {
        // SAFETY: the kernel picks the address, so nothing is mapped over.
        let start =
            unsafe { mm::mmap_anonymous(ptr::null_mut(), len, READ_WRITE, MapFlags::PRIVATE) }?;
        let mapping = Self {
            start: start.cast(),
            len,
        };
        // SAFETY: the range was just mapped. The advice spares a fork from copying pinned pages.
        unsafe { mm::madvise(start, len, Advice::LinuxDontFork) }?;
        Ok(mapping)
    }

    /// A pointer to `count` values at `offset`. Panics unless they are in bounds and aligned.
    pub fn at<T>(&self, offset: usize, count: usize) -> *mut T {
        assert!(offset <= self.len && count * size_of::<T>() <= self.len - offset);
        assert!(offset.is_multiple_of(align_of::<T>()));
        self.start.wrapping_add(offset).cast()
    }
}

impl Drop for Mapping {
    fn drop(&mut self) {
        // SAFETY: this is the range that was mapped, and its users borrow from or own `self`.
        let _ = unsafe { mm::munmap(self.start.cast(), self.len) };
    }
}
