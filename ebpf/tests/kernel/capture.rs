//! The capture that follows a probe through the host's interfaces.

use evpulse_ebpf::Capture;
use evpulse_engine::Family;

use crate::support::frame::{Reply, SOURCE};
use crate::support::host::{SMALL, isolate};
use crate::support::{FAR, add_veth, bind, send, wait_until};
use crate::verdicts::near_misses;

#[test]
fn a_backends_frames_are_captured_by_the_sources_address_or_mac_in_any_tunnel() {
    isolate();
    add_veth("");
    let mut far = bind(FAR, 0, SMALL);
    for inner in Family::BOTH {
        let reply = Reply::new(Family::V4, inner).as_routed();
        let (source, backend) = (reply.inner.to, reply.inner.from);
        let stranger = near_misses(source).next().unwrap();
        let capture = Capture::start(&SOURCE, backend).unwrap();
        let mut wanted = Vec::new();
        let [router, own] = [reply.to_mac, SOURCE.mac];
        for (from, to, from_mac, to_mac, is_wanted) in [
            (backend, stranger, router, router, false),
            (stranger, source, router, own, false),
            (stranger, backend, router, router, false),
            (source, stranger, own, router, false),
            (stranger, backend, own, router, true),
            (backend, stranger, router, own, true),
            (source, backend, router, router, true),
            (backend, source, router, router, true),
        ] {
            let [over_ipv4, over_ipv6] = Family::BOTH.map(|outer| {
                let routed = Reply::new(outer, inner).as_routed();
                routed.with(|it| {
                    (it.inner.from, it.inner.to) = (from, to);
                    (it.from_mac, it.to_mac) = (from_mac, to_mac);
                })
            });
            let frames = [
                over_ipv4.inner_frame(),
                over_ipv4.bytes(),
                over_ipv6.bytes(),
            ];
            frames.iter().for_each(|frame| send(&mut far, frame));
            if is_wanted {
                wanted.extend(frames);
            }
        }
        let mut arrived = Vec::new();
        wait_until("the last frame is captured", || {
            let frames = capture.frames().into_iter().filter(|it| !it.is_outgoing);
            arrived.extend(frames.map(|it| it.bytes));
            arrived.last() == wanted.last()
        });
        assert_eq!(arrived, wanted);
    }
}
