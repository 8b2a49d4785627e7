//! The filter as libbpf loads it, driven by test runs.

use std::os::fd::AsFd;

use evpulse_ebpf::{DropReason, Filter, Socket};
use libbpf_rs::{MapCore, Object, ObjectBuilder, ProgramInput};

use super::frame::Reply;
use super::host::{isolate, serve_test_runs};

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
}

/// The program's return code, and the frame as it left it.
pub fn test_run(object: &Object, frame: &[u8]) -> (u32, Vec<u8>) {
    let mut after = vec![0; frame.len()];
    let input = ProgramInput {
        data_in: Some(frame),
        data_out: Some(&mut after),
        ..ProgramInput::default()
    };
    let code = object
        .progs_mut()
        .next()
        .unwrap()
        .test_run(input)
        .unwrap()
        .return_value;
    (code, after)
}

pub const XDP_REDIRECT: u32 = 4;

impl Rig {
    pub fn new() -> Self {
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
        let mut filter = Filter::from_loaded(program, map, None).unwrap();
        let socket = Some(serve_test_runs(&mut filter));
        Self {
            filter,
            socket,
            object,
        }
    }

    /// Also asserts that the frame is intact, but for a stamp, and that the counters agree.
    pub fn verdict_on(&self, frame: &[u8]) -> Verdict {
        let before = self.filter.entries.counters();
        let (code, left) = test_run(&self.object, frame);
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
