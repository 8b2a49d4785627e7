//! Fills the tables from the kernel's, on a netlink thread.

use std::collections::BTreeSet;
use std::io;

use evpulse_engine::Prefix;

use super::{RoutingTables, is_on_link_only};
use crate::wire::TableReader;

/// What is followed.
#[derive(Clone, Default, PartialEq, Eq)]
pub(crate) struct Scope {
    pub tables: BTreeSet<u32>,
    /// The `external` VXLAN devices that carry an L3VNI.
    pub tunnels: BTreeSet<u32>,
}

impl RoutingTables {
    /// They have no routes yet.
    pub fn with_tables(tables: &BTreeSet<u32>) -> Self {
        Self {
            tables: tables.iter().map(|&id| (id, <_>::default())).collect(),
            ..Self::default()
        }
    }

    /// Adds what they lack, and gives `added` the table and prefix of each such route.
    pub fn fill(
        &mut self,
        reader: &mut TableReader,
        tunnels: &BTreeSet<u32>,
        mut added: impl FnMut(u32, Prefix),
    ) -> io::Result<()> {
        // This dump waits for the kernel's routing lock, and so for the end of a change that has been
        // announced. Those of routes need not.
        let nexthops = reader.route_nexthops()?.into_iter();
        self.nexthops = nexthops.map(|nexthop| (nexthop.id, nexthop)).collect();
        for &device in tunnels {
            for entry in reader.neighbours(device)? {
                let router = entry.ip.zip(entry.resolved());
                (self.routers).extend(router.map(|(ip, mac)| ((device, ip), mac)));
            }
        }
        for (&id, table) in &mut self.tables {
            // Routes with one prefix and metric come one after another.
            let mut last_added = None;
            reader.stream_routes(id, |route| {
                let prefix = Prefix::new(route.destination, route.prefix_len);
                let mut peers = table.peers(prefix, route.metric);
                let is_new = peers.is_empty()
                    || last_added == Some((prefix, route.metric)) && !peers.contains(&route.action);
                if is_new && !is_on_link_only(&route) {
                    peers.push(route.action);
                    table.set_peers(prefix, route.metric, peers);
                    last_added = Some((prefix, route.metric));
                    added(id, prefix);
                }
            })?;
        }
        Ok(())
    }
}
