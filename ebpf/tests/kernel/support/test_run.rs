//! `BPF_PROG_TEST_RUN`, on a frame in one buffer or in several.

use std::io;
use std::os::fd::{AsRawFd, BorrowedFd};

use libbpf_rs::libbpf_sys::{bpf_prog_test_run_opts, bpf_test_run_opts};

#[derive(Clone, Copy)]
pub enum Buffers {
    One,
    /// The linear part has this many bytes.
    SplitAt(usize),
}

#[allow(dead_code, reason = "the tests and the benchmark each read a part")]
pub struct Run {
    pub code: u32,
    /// As the program left it.
    pub frame: Vec<u8>,
    /// The kernel's own mean over the repeats.
    pub nanos: u32,
}

pub fn run(
    program: BorrowedFd<'_>,
    frame: &[u8],
    buffers: Buffers,
    repeat: i32,
) -> io::Result<Run> {
    let mut after = vec![0; frame.len()];
    let linear = match buffers {
        Buffers::One => frame.len(),
        Buffers::SplitAt(len) => len,
    };
    // The start of a `struct xdp_md`: `data` and `data_end`.
    let context = [0, linear as u32];
    let mut options = bpf_test_run_opts {
        sz: size_of::<bpf_test_run_opts>() as _,
        data_in: frame.as_ptr().cast(),
        data_size_in: frame.len() as u32,
        data_out: after.as_mut_ptr().cast(),
        data_size_out: after.len() as u32,
        repeat,
        ..bpf_test_run_opts::default()
    };
    if let Buffers::SplitAt(_) = buffers {
        options.ctx_in = context.as_ptr().cast();
        options.ctx_size_in = size_of_val(&context) as u32;
    }
    // SAFETY: `options` points only at `frame`, `after` and `context`, with their lengths.
    match unsafe { bpf_prog_test_run_opts(program.as_raw_fd(), &mut options) } {
        0 => Ok(Run {
            code: options.retval,
            frame: after[..options.data_size_out as usize].to_vec(),
            nanos: options.duration,
        }),
        error => Err(io::Error::from_raw_os_error(-error)),
    }
}

/// The major and minor version of the running kernel.
pub fn kernel_version() -> (u32, u32) {
    let release = std::fs::read_to_string("/proc/sys/kernel/osrelease").unwrap();
    let mut numbers = release.split(|it: char| !it.is_ascii_digit());
    let mut next = || numbers.next().unwrap().parse().unwrap();
    (next(), next())
}

/// Whether this kernel takes [`Buffers::SplitAt`]. One that is new enough must.
pub fn can_split(program: BorrowedFd<'_>) -> bool {
    let refusal = run(program, &[0; 64], Buffers::SplitAt(0), 1).err();
    assert!(
        refusal.is_none() || kernel_version() < (6, 18),
        "a test run with an empty linear part failed: {refusal:?}"
    );
    refusal.is_none()
}
