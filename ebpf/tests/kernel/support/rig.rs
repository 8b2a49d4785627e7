//! The filter as libbpf loads it, driven by test runs.

use std::io::{self, Write};
use std::os::fd::{AsFd, OwnedFd};
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;
use std::thread;

use evpulse_ebpf::{DropReason, Filter, LONG_FRAME, Socket, SocketOptions};
use libbpf_rs::{MapCore, MapFlags, Object, ObjectBuilder};

use super::bind;
use super::frame::Reply;
use super::host::{LOOPBACK, SMALL, isolate, serve_test_runs};
use super::test_run::{self, Buffers};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Verdict {
    Pass,
    Redirect,
    Drop(DropReason),
}

pub struct Rig {
    pub filter: Filter,
    pub socket: Option<Socket>,
    pub object: Object,
    pub runner: Runner,
}

/// How much of each frame a driver puts in its linear part.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Layout {
    Linear,
    /// As mlx5 does at a jumbo MTU.
    EmptyLinearPart,
    /// Another length for each run.
    PartlyLinear,
}

/// Makes a test for each [`Layout`] of each of these functions, which take a [`Rig`].
macro_rules! in_every_layout {
    ($($test:ident),+ $(,)?) => {$(
        mod $test {
            use $crate::support::rig::{Layout, Rig};

            #[test]
            fn linear() {
                Rig::run(Layout::Linear, super::$test);
            }

            #[test]
            fn empty_linear_part() {
                Rig::run(Layout::EmptyLinearPart, super::$test);
            }

            #[test]
            fn partly_linear() {
                Rig::run(Layout::PartlyLinear, super::$test);
            }
        }
    )+};
}

pub(crate) use in_every_layout;

pub struct Runner {
    program: OwnedFd,
    pub layout: Layout,
    runs: AtomicUsize,
}

impl Runner {
    /// The program's return code, and the frame as it left it.
    pub fn run(&self, frame: &[u8]) -> (u32, Vec<u8>) {
        let buffers = match self.layout {
            Layout::Linear => Buffers::One,
            Layout::EmptyLinearPart => Buffers::SplitAt(0),
            Layout::PartlyLinear => {
                // The step is a prime, so that a test of a few frames tries lengths that are far apart.
                let step = self.runs.fetch_add(1, Relaxed) * 257;
                let lengths = frame.len().min(LONG_FRAME).saturating_sub(ETHERNET).max(1);
                Buffers::SplitAt(ETHERNET + step % lengths)
            }
        };
        let run = test_run::run(self.program.as_fd(), frame, buffers, 1).unwrap();
        (run.code, run.frame)
    }
}

/// A test run takes no shorter linear part, but for an empty one.
const ETHERNET: usize = 14;
pub const XDP_REDIRECT: u32 = 4;

impl Rig {
    fn new(layout: Layout) -> Self {
        isolate();
        let object = ObjectBuilder::default()
            .open_memory(Filter::OBJECT)
            .unwrap()
            .load()
            .unwrap();
        let program = object
            .progs()
            .next()
            .unwrap()
            .as_fd()
            .try_clone_to_owned()
            .unwrap();
        let map = |name: &str| {
            let map = object.maps().find(|map| map.name() == name)?;
            map.as_fd().try_clone_to_owned().ok()
        };
        let runner = Runner {
            program: program.try_clone().unwrap(),
            layout,
            runs: 0.into(),
        };
        let mut filter = Filter::from_loaded(program, map, None).unwrap();
        let socket = Some(serve_test_runs(&mut filter, SMALL));
        Self {
            filter,
            socket,
            object,
            runner,
        }
    }

    /// Runs a test, or says that this kernel cannot make frames with that layout.
    pub fn run(layout: Layout, test: impl FnOnce(Self)) {
        let rig = Self::new(layout);
        if layout == Layout::Linear || test_run::can_split(rig.runner.program.as_fd()) {
            // A test run redirects nothing, so the verdicts can be tested whatever sockets can take.
            rig.pretend_sockets_take_multi_buffer(true);
            return test(rig);
        }
        // Unlike `eprintln`, this is shown for a test that passes.
        let thread = thread::current();
        let name = thread.name().unwrap_or("a test");
        let cause =
            "this kernel's test runs cannot split a short frame, as those of Linux 6.18 can";
        let _ = writeln!(io::stderr(), "{name} was not run: {cause}");
    }

    /// Closes the socket, and gives the filter another in its place.
    pub fn rebind(&mut self, options: SocketOptions) {
        self.socket = None;
        let socket = self.socket.insert(bind(LOOPBACK, 0, options));
        (self.filter.attachments.register(LOOPBACK, 0, socket)).unwrap();
    }

    pub fn pretend_sockets_take_multi_buffer(&self, taken: bool) {
        const OFFSET: usize = 16;
        let globals = self.object.maps().find(|map| map.name() == "globals");
        let (globals, key) = (globals.unwrap(), [0; 4]);
        let mut value = globals.lookup(&key, MapFlags::ANY).unwrap().unwrap();
        value[OFFSET..][..8].copy_from_slice(&u64::from(taken).to_ne_bytes());
        globals.update(&key, &value, MapFlags::ANY).unwrap();
    }

    /// Also asserts that the frame is intact, but for a stamp, and that the counters agree.
    pub fn verdict_on(&self, frame: &[u8]) -> Verdict {
        let before = self.filter.entries.counters();
        let (code, left) = self.runner.run(frame);
        let after = self.filter.entries.counters();
        let counted: Vec<Verdict> = DropReason::ALL
            .map(|reason| {
                (
                    Verdict::Drop(reason),
                    after.dropped(reason) - before.dropped(reason),
                )
            })
            .into_iter()
            .chain([(Verdict::Redirect, after.redirected - before.redirected)])
            .flat_map(|(verdict, count)| vec![verdict; count as usize])
            .collect();
        let (verdict, stamp_len) = match (code, &counted[..]) {
            (1, &[dropped @ Verdict::Drop(_)]) => (dropped, 0),
            (2, []) => (Verdict::Pass, 0),
            (XDP_REDIRECT, [Verdict::Redirect]) => (Verdict::Redirect, 8),
            _ => panic!("the filter returned {code} and counted {counted:?}"),
        };
        assert_eq!(left[stamp_len..], frame[stamp_len..]);
        verdict
    }

    #[track_caller]
    pub fn expect(&self, reply: &Reply, verdict: Verdict) {
        assert_eq!(self.verdict_on(&reply.bytes()), verdict, "{reply:?}");
    }
}
