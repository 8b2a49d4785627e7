//! The kernel rows that FRR installs for remote routes, and the commands that write them.

use std::collections::BTreeMap;
use std::io::Write;

use anyhow::Result;

use super::l3vni::METRIC;
use super::reflector::{Received, RemoteRoutes};
use super::tables::{FLOOD_MAC, HostTables, RowKey, TenantTables};
use crate::netns::Netns;

/// The command that installs each row that the lab has installed on one host.
#[derive(Default)]
pub(super) struct InstalledRows(BTreeMap<RowKey, String>);

/// Commands for `bridge -batch` and `ip -batch`.
#[derive(Default)]
pub(super) struct RowChanges {
    bridge: String,
    ip: String,
}

impl InstalledRows {
    /// Forgets the rows that have left the kernel, so that they are installed again if wanted.
    pub fn forget_missing(&mut self, tables: &HostTables) {
        self.0.retain(|key, _| tables.remote_rows.contains(key));
    }

    /// Returns the commands that make the rows match `routes`, and records their effect. Rows that
    /// a test has added itself are left alone.
    pub fn update(&mut self, tables: &mut HostTables, received: &Received) -> RowChanges {
        let routes = &received.by_vni;
        let routed = tables
            .l3vni
            .as_ref()
            .map(|it| it.rows_for(&received.prefixes));
        let mut wanted = routed.unwrap_or_default();
        for (vni, tenant) in &mut tables.tenants {
            wanted.extend(rows_for(tenant, &routes[vni]));
            // The remote row replaces the local one of a MAC that has moved away.
            let remote = &routes[vni].macs;
            tenant.local_macs.retain(|mac, _| !remote.contains_key(mac));
        }
        let mut changes = RowChanges::default();
        for (key, command) in self.0.iter().filter(|row| !wanted.contains_key(row.0)) {
            if let Some(removal) = key
                .removal()
                .filter(|_| !has_moved_here(key, command, tables))
            {
                changes.push(key, &removal);
            }
        }
        for (key, command) in &wanted {
            if self.0.get(key) != Some(command) {
                changes.push(key, command);
            }
        }
        self.0 = wanted;
        changes
    }
}

/// Whether a row is for a MAC that is now on a local port. FRR leaves such rows behind.
fn has_moved_here(key: &RowKey, command: &str, tables: &HostTables) -> bool {
    let has_row = |tenant: &&TenantTables| match key {
        RowKey::Flood { .. } | RowKey::Nexthop(_) | RowKey::Route(_) => false,
        RowKey::BridgeMac { vxlan, .. } | RowKey::VxlanMac { vxlan, .. } => *vxlan == tenant.vxlan,
        RowKey::Neighbour { bridge, .. } => *bridge == tenant.bridge,
    };
    let tenants = tables.tenants.values().filter(has_row);
    let mut macs = tenants.flat_map(|tenant| tenant.local_macs.keys());
    macs.any(|mac| command.contains(mac))
}

fn rows_for(tenant: &TenantTables, routes: &RemoteRoutes) -> Vec<(RowKey, String)> {
    let TenantTables { vxlan, bridge, .. } = tenant;
    let mut rows = Vec::new();
    for &vtep in &routes.flood_list {
        let command = format!("fdb append {FLOOD_MAC} dev {vxlan} dst {vtep} self permanent");
        let vxlan = vxlan.clone();
        rows.push((RowKey::Flood { vxlan, vtep }, command));
    }
    for (mac, (vtep, route)) in &routes.macs {
        let learnt = format!("fdb replace {mac} dev {vxlan} extern_learn dynamic");
        let sticky = format!("fdb replace {mac} dev {vxlan} sticky static");
        // FRR's MAC+IP routes are never sticky, and they add `extern_learn` to the bridge's row.
        let on_bridge = match (route.sticky, route.ips.is_empty()) {
            (false, _) => format!("{learnt} master"),
            (true, true) => format!("{sticky} master"),
            (true, false) => format!("{sticky} master\n{learnt} master"),
        };
        let row = if route.sticky { sticky } else { learnt };
        let key = RowKey::BridgeMac {
            vxlan: vxlan.clone(),
            mac: mac.clone(),
        };
        rows.push((key, on_bridge));
        let key = RowKey::VxlanMac {
            vxlan: vxlan.clone(),
            mac: mac.clone(),
        };
        rows.push((key, format!("{row} self dst {vtep}")));
        for (&ip, &is_router) in &route.ips {
            let router = if is_router { "router" } else { "" };
            let flags = format!("extern_learn nud noarp protocol zebra {router}");
            let command = format!("neighbour replace {ip} lladdr {mac} dev {bridge} {flags}");
            let bridge = bridge.clone();
            rows.push((RowKey::Neighbour { bridge, ip }, command));
        }
    }
    rows
}

impl RowKey {
    /// The command that removes the row, and spares a local one that has replaced it.
    fn removal(&self) -> Option<String> {
        Some(match self {
            Self::Flood { vxlan, vtep } => {
                format!("fdb delete {FLOOD_MAC} dev {vxlan} dst {vtep} self")
            }
            Self::BridgeMac { vxlan, mac } => format!("fdb delete {mac} dev {vxlan} master"),
            Self::VxlanMac { vxlan, mac } => format!("fdb delete {mac} dev {vxlan} self"),
            Self::Neighbour { bridge, ip } => {
                format!("neighbour flush to {ip} dev {bridge} nud noarp")
            }
            Self::Route(prefix) => format!("route delete {prefix} proto bgp metric {METRIC}"),
            // zebra keeps an unused nexthop object for minutes.
            Self::Nexthop(_) => return None,
        })
    }
}

impl RowChanges {
    fn push(&mut self, key: &RowKey, command: &str) {
        let script = match key {
            RowKey::Neighbour { .. } | RowKey::Nexthop(_) | RowKey::Route(_) => &mut self.ip,
            _ => &mut self.bridge,
        };
        *script += command;
        script.push('\n');
    }

    /// Runs and logs every command. Some fail if a test removes a device at the same moment.
    pub fn apply(&self, netns: &Netns, log: &mut impl Write) -> Result<()> {
        let mut run = |tool: &str, script: &str| {
            if !script.is_empty() {
                log.write_all(script.as_bytes())?;
                netns.tool(&format!("{tool} -force -batch -"), script)?;
            }
            Ok(())
        };
        run("bridge", &self.bridge).and(run("ip", &self.ip))
    }
}
