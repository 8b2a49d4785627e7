//! The bpf(2) commands that aya does not offer in the form we need.
//!
//! Its XDP attach falls back to netlink, which would outlive a killed process, its links cannot
//! be detached while something else refers to them, and it has no batch operations.

use std::ffi::CString;
use std::io;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, FromRawFd, OwnedFd, RawFd};
use std::os::unix::ffi::OsStrExt;
use std::path::Path;

use aya::Pod;
use aya::maps::{HashMap, IterableMap, MapData};

use crate::error::checked;

const OBJ_PIN: i32 = 6;
const OBJ_GET: i32 = 7;
const OBJ_GET_INFO_BY_FD: i32 = 15;
const MAP_LOOKUP_BATCH: i32 = 24;
const MAP_UPDATE_BATCH: i32 = 26;
const LINK_CREATE: i32 = 28;
const LINK_UPDATE: i32 = 29;
const LINK_DETACH: i32 = 34;
const ATTACH_XDP: u32 = 37;

/// # Safety
///
/// `attr` must be the start of `command`'s member of `union bpf_attr`, and every address in it
/// must be valid for what the command does there.
unsafe fn bpf<T>(command: i32, attr: &mut T) -> io::Result<i64> {
    // SAFETY: the caller vouches for the contents, and the size is that of `attr`.
    checked(unsafe { libc::syscall(libc::SYS_bpf, command, &raw mut *attr, size_of::<T>()) })
}

fn number(fd: BorrowedFd<'_>) -> u32 {
    fd.as_raw_fd().cast_unsigned()
}

pub fn link_create(program: BorrowedFd<'_>, nic: u32, flags: u32) -> io::Result<OwnedFd> {
    // SAFETY: the attributes hold no address.
    let fd = unsafe { bpf(LINK_CREATE, &mut [number(program), nic, ATTACH_XDP, flags]) }?;
    // SAFETY: the command returns a new descriptor.
    Ok(unsafe { OwnedFd::from_raw_fd(fd as RawFd) })
}

pub fn link_update(link: BorrowedFd<'_>, program: BorrowedFd<'_>) -> io::Result<()> {
    // SAFETY: the attributes hold no address.
    unsafe { bpf(LINK_UPDATE, &mut [number(link), number(program)]) }.map(drop)
}

pub fn link_detach(link: BorrowedFd<'_>) -> io::Result<()> {
    // SAFETY: the attributes hold no address.
    unsafe { bpf(LINK_DETACH, &mut [number(link)]) }.map(drop)
}

/// The id of the program that a link runs.
pub fn link_program(link: BorrowedFd<'_>) -> io::Result<u32> {
    #[repr(C)]
    struct Attr([u32; 2], u64);
    // The type, id and prog_id of bpf_link_info.
    let mut info = [0_u32; 3];
    let mut attr = Attr(
        [number(link), size_of_val(&info) as u32],
        info.as_mut_ptr() as u64,
    );
    // SAFETY: the kernel writes at most the given length to `info`.
    unsafe { bpf(OBJ_GET_INFO_BY_FD, &mut attr) }?;
    Ok(info[2])
}

fn at_path(command: i32, path: &Path, fd: u32) -> io::Result<i64> {
    #[repr(C)]
    struct Attr(u64, [u32; 2]);
    let path = CString::new(path.as_os_str().as_bytes())?;
    // SAFETY: both commands that come here only read the path, which outlives the call.
    unsafe { bpf(command, &mut Attr(path.as_ptr() as u64, [fd, 0])) }
}

pub fn pin(object: BorrowedFd<'_>, path: &Path) -> io::Result<()> {
    at_path(OBJ_PIN, path, number(object)).map(drop)
}

pub fn open_pin(path: &Path) -> io::Result<OwnedFd> {
    let fd = at_path(OBJ_GET, path, 0)?;
    // SAFETY: the command returns a new descriptor.
    Ok(unsafe { OwnedFd::from_raw_fd(fd as RawFd) })
}

#[repr(C)]
struct Batch {
    from: u64,
    next: u64,
    keys: u64,
    values: u64,
    count: u32,
    map: u32,
}

/// A hash map whose entries are read and written thousands to a system call.
pub struct Bulk<'a, K, V>(pub &'a HashMap<MapData, K, V>);

impl<K: Pod + Default, V: Pod + Default> Bulk<'_, K, V> {
    fn batch(&self, keys: *const K, values: *const V, count: usize) -> Batch {
        Batch {
            from: 0,
            next: 0,
            keys: keys as u64,
            values: values as u64,
            count: count as u32,
            map: number(self.0.map().fd().as_fd()),
        }
    }

    /// Visits every entry, some at a time.
    pub fn scan(&self, mut each: impl FnMut(&[K], &[V]) -> io::Result<()>) -> io::Result<()> {
        const STEP: usize = 4096;
        let (mut keys, mut values) = (vec![K::default(); STEP], vec![V::default(); STEP]);
        let mut bucket = 0_u32;
        loop {
            let mut batch = self.batch(keys.as_mut_ptr(), values.as_mut_ptr(), STEP);
            batch.from = &raw mut bucket as u64;
            batch.next = batch.from;
            // SAFETY: aya has checked the sizes of K and V, there is room for STEP of each, and
            // a hash map's cursor is a 32-bit bucket number.
            let finished = match unsafe { bpf(MAP_LOOKUP_BATCH, &mut batch) } {
                Ok(_) => false,
                Err(error) if error.raw_os_error() == Some(libc::ENOENT) => true,
                Err(error) => return Err(error),
            };
            let count = batch.count as usize;
            each(&keys[..count], &values[..count])?;
            if finished {
                return Ok(());
            }
        }
    }

    pub fn insert(&self, keys: &[K], values: &[V]) -> io::Result<()> {
        let mut batch = self.batch(keys.as_ptr(), values.as_ptr(), keys.len().min(values.len()));
        // SAFETY: aya has checked the sizes of K and V, and both slices hold `count` of them.
        unsafe { bpf(MAP_UPDATE_BATCH, &mut batch) }.map(drop)
    }
}
