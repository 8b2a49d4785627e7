//! ARP and neighbour discovery, as the prober receives them. An input is a byte of options for the
//! [`Rig`], and then [`Edit`]s.

use std::net::{Ipv4Addr, Ipv6Addr};
use std::time::Duration;

use evpulse_engine::packet::{Discovery, Ends};
use evpulse_engine::{Family, Mac, Vni};

use crate::edit::Edit;
use crate::prober::{BACKEND_MAC, BACKENDS, Rig, SOURCE};

/// One by the port, and one to each of the rig's two VTEPs.
const BROADCAST: usize = 3;

pub fn messages(input: &[u8]) -> bool {
    let Some((&options, edits)) = input.split_first() else {
        return false;
    };
    let mut rig = Rig::new(options, &[]);
    let (genuine, mut answered) = (genuine(), false);
    for edit in Edit::list(edits) {
        let message = genuine[usize::from(edit.choice) % genuine.len()];
        if let Some(it) = rig.deliver(Vni::new(1).unwrap(), message.frame(), &edit) {
            let heard = Discovery::parse(&it.frame);
            let asked = match heard {
                Some(Discovery::Solicitation { ends, .. }) => Some(ends.to()),
                _ => None,
            };
            let claimed = heard.map(|it| it.speaker());
            let claimed = claimed.filter(|&(mac, ip)| mac != SOURCE.mac && SOURCE.has(ip));
            let address_probe = claimed.map(|(_, ip)| Discovery::probe(SOURCE.mac, ip).frame());
            assert!(it.answers.len() <= BROADCAST);
            // It speaks only for the source: when asked, or to ask who else holds its address.
            for answer in &it.answers {
                if address_probe.as_deref() == Some(answer) {
                    continue;
                }
                let (mac, ip) = Discovery::parse(answer).expect("well formed").speaker();
                assert!(mac == SOURCE.mac && SOURCE.has(ip) && asked == Some(ip));
                answered = true;
            }
        }
        rig.wait(Duration::from_millis(1) * edit.pause.into());
    }
    answered
}

fn genuine() -> Vec<Discovery> {
    let nobody = [Ipv4Addr::UNSPECIFIED.into(), Ipv6Addr::UNSPECIFIED.into()];
    let mut messages = Vec::new();
    for from in BACKENDS.into_iter().chain(nobody).chain(SOURCE.ips()) {
        let source = SOURCE.ip(Family::of(from));
        let ends = source.and_then(|to| Ends::new(from, to)).unwrap();
        for mac in [BACKEND_MAC, SOURCE.mac] {
            let answer = |to| Discovery::answer(mac, ends, to);
            messages.push(Discovery::Solicitation { mac, ends });
            messages.extend([SOURCE.mac, Mac::BROADCAST].map(answer));
        }
    }
    messages
}
