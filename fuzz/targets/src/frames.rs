//! Replies to TCP, UDP and ICMP probes, as the prober receives them. An input is a byte of options
//! for the [`Rig`], and then [`Edit`]s.

use std::time::Duration;

use evpulse_engine::packet::{
    Checksum, Discovery, Ends, Flags, Form, Frame, Message, Quoted, TcpSegment,
};
use evpulse_engine::{CheckKind, IcmpCause, Vni};

use crate::edit::Edit;
use crate::prober::Rig;

/// What ties a reply to its probe: the tenant, the addresses, the ports and the token.
type Tie = (Vni, Ends, u16, u16, u32);

pub fn replies(input: &[u8]) -> bool {
    let Some((&options, edits)) = input.split_first() else {
        return false;
    };
    let mut rig = Rig::new(
        options,
        &[
            CheckKind::Tcp,
            CheckKind::Udp { echo: true },
            CheckKind::Icmp,
        ],
    );
    let (mut genuine, mut delivered) = (Vec::new(), 0);
    for edit in Edit::list(edits) {
        for (vni, probe) in rig.probes.0.drain(..) {
            genuine.extend(replies_to(&probe).into_iter().map(|reply| {
                let tie = tie(vni, &reply).expect("what the engine writes, it reads");
                (tie, reply)
            }));
        }
        let Some(((vni, ..), reply)) = genuine.iter().rev().cycle().nth(edit.choice.into()) else {
            break;
        };
        if let Some(it) = rig.deliver(*vni, reply.clone(), &edit) {
            let tie = tie(it.vni, &it.frame);
            let is_genuine = genuine.iter().any(|(known, _)| Some(*known) == tie);
            delivered += u64::from(is_genuine);
            // A reply draws one reset at most, and a forged one nothing.
            let allowed = usize::from(is_genuine);
            assert!(it.answers.len() <= allowed || Discovery::parse(&it.frame).is_some());
        }
        rig.wait(Duration::from_millis(8) * edit.pause.into());
    }
    let counted = rig.finish();
    assert!(counted <= delivered, "a reply counted that no probe drew");
    counted > 0
}

fn replies_to(probe: &[u8]) -> Vec<Frame> {
    let cause = IcmpCause::Prohibited;
    if let Some((segment, _)) = TcpSegment::parse(probe) {
        let mut replies = vec![Message::rejecting(&segment, cause).frame()];
        if segment.flags == Flags::Syn {
            replies.extend([Flags::SynAck, Flags::RstAck].map(|it| segment.reply(it, 1).frame()));
        }
        return replies;
    }
    let Some((probe, _)) = Message::parse(probe) else {
        return Vec::new();
    };
    let forms = match probe.form {
        Form::Datagram => &[Form::PORT_UNREACHABLE][..],
        _ => &[Form::error(Quoted::EchoRequest, cause), Form::EchoReply],
    };
    forms.iter().map(|&it| probe.reply(it).frame()).collect()
}

fn tie(vni: Vni, frame: &[u8]) -> Option<Tie> {
    match (TcpSegment::parse(frame), Message::parse(frame)) {
        (Some((it, Checksum::Right | Checksum::Unfinished)), _) => {
            Some((vni, it.ends, it.from_port, it.to_port, it.acknowledgement))
        }
        (_, Some((it, Checksum::Right))) => {
            Some((vni, it.ends, it.from_port, it.to_port, it.token))
        }
        _ => None,
    }
}
