//! A view made from recorded messages, with no kernel.

use std::hint::black_box;

use evpulse_engine::Vni;

use super::View;
use crate::change::Changes;
use crate::owner::Owner;
use crate::routing::{RoutingEvent, RoutingTables};
use crate::topology::Topology;
use crate::wire::{
    Address, Device, Entry, Nexthop, RTM_DELNEXTHOP, RTM_NEWNEXTHOP, Vlans, messages, route_span,
};

impl View {
    /// Reads the devices in `capture`, and then its rows, nexthops and routes in order, for the fuzzer.
    /// Errors are no part of a view, and are only parsed.
    #[doc(hidden)]
    pub fn replay(capture: &[u8], vni: Vni, l3vni: Option<Vni>) -> Self {
        let (mut view, mut changes) = (
            Self::new(Owner::new("replay"), devices(capture)),
            Changes::default(),
        );
        view.watch([(vni, l3vni)].into(), &mut changes);
        view.begin_reading();
        view.finish_reading(&mut changes);
        view.install(RoutingTables::with_tables(&view.scope().tables));
        view.settle(&mut changes);
        for message in messages(capture) {
            match RoutingEvent::parse(message, view.scope()) {
                Some(event) => view.apply(event),
                None => _ = view.play(message.kind, message.payload, &mut changes),
            }
            view.settle(&mut changes);
            if message.is_last() {
                black_box(message.verdict().is_ok());
            }
        }
        view
    }

    fn play(&mut self, kind: u16, payload: &[u8], changes: &mut Changes) -> Option<()> {
        match kind {
            libc::RTM_NEWNEIGH | libc::RTM_DELNEIGH => {
                let entry = Entry::parse(payload)?;
                let present = (kind == libc::RTM_NEWNEIGH).then_some(&entry);
                self.put(self.place(&entry)?, present, true, changes);
            }
            RTM_NEWNEXTHOP => self.put_nexthop(Nexthop::parse(payload)?),
            RTM_DELNEXTHOP => self.remove_nexthop(Nexthop::parse(payload)?.id),
            libc::RTM_NEWROUTE => _ = black_box(route_span(payload)),
            _ => {}
        }
        Some(())
    }
}

fn devices(capture: &[u8]) -> Topology {
    let mut topology = Topology::default();
    for message in messages(capture) {
        let payload = message.payload;
        let of_bridge = payload.first() == Some(&(libc::AF_BRIDGE as u8));
        match message.kind {
            libc::RTM_NEWLINK if of_bridge => topology.vlans.extend(Vlans::parse(payload)),
            libc::RTM_NEWLINK => topology.add(Device::parse(payload)),
            libc::RTM_NEWADDR => topology.addresses.extend(Address::parse(payload)),
            _ => {}
        }
    }
    topology
}
