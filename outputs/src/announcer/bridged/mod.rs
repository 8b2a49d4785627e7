//! The addresses of bridged tenants. One host holds each, with a MAC that moves with it.
//!
//! A static FDB row on our port has the routing daemon advertise the MAC. No interface ever has that
//! MAC, since FRR would then ignore other hosts' routes for it, and a dead holder's row could never be
//! displaced. So `rules` hand its frames to the SVI, and put it into the host's ARP and ND.

mod claim;
mod link;
mod missing;
mod rules;
mod search;
mod site;
mod table;
mod tunnels;

use std::collections::{BTreeMap, BTreeSet};

use anyhow::{Context, Result};
use evpulse_engine::vip::{VipId, VipReport, VipState, vip_mac};
use evpulse_engine::{Time, Vni};

use self::claim::Lease;
use self::rules::{ARP_RULES, BRIDGE_RULES, HELD};
use self::site::Site;
use self::table::{Elements, Table};
use self::tunnels::Tunnels;
use super::pass::{Pass, TenantOrders};
use crate::output::Clock;

pub(super) struct Bridged {
    sites: BTreeMap<Vni, Site>,
    /// Why a tenant's devices cannot carry a VIP now.
    faults: BTreeMap<Vni, String>,
    bridge_table: Table,
    arp_table: Table,
    /// `None` before the first pass, when an earlier run may have left them.
    has_tables: Option<bool>,
    tunnels: Tunnels,
}

impl Bridged {
    pub fn new(clock: Clock) -> Self {
        Self {
            sites: BTreeMap::new(),
            faults: BTreeMap::new(),
            bridge_table: Table::new(&BRIDGE_RULES, clock),
            arp_table: Table::new(&ARP_RULES, clock),
            has_tables: None,
            tunnels: Tunnels::default(),
        }
    }

    pub fn step(
        &mut self,
        pass: &mut Pass<'_>,
        tenants: &[TenantOrders<'_>],
    ) -> Vec<(VipId, VipReport)> {
        let now = pass.now;
        if pass.devices_changed {
            self.follow_devices(pass, tenants);
        }
        let clashes = self.take_orders(tenants, now);
        self.sites.values_mut().for_each(|it| it.decide(pass));
        let tables = self.write_tables(now);
        for site in self.sites.values_mut() {
            site.act(pass, &mut self.tunnels, &tables);
        }
        // The port of a tenant with a fault is still in its bridge, and needs the rules.
        (self.sites).retain(|vni, it| !it.is_empty() || self.faults.contains_key(vni));
        if self.sites.is_empty() {
            self.remove_tables();
        }

        let tables = tables.err().map(|it| format!("{it:#}"));
        let report = |vni, id: &VipId| {
            let cause = (self.faults.get(&vni).or(tables.as_ref())).or(clashes.get(id));
            let failed = cause.map(|it| VipReport {
                state: VipState::Failed(it.clone()),
                ..VipReport::default()
            });
            failed.or_else(|| self.sites.get(&vni)?.report(id.address, now))
        };
        let orders =
            (tenants.iter()).flat_map(|it| it.orders.iter().map(|order| (it.tenant.vni, order.0)));
        orders
            .map(|(vni, id)| (id.clone(), report(vni, id).unwrap_or_default()))
            .collect()
    }

    fn follow_devices(&mut self, pass: &Pass<'_>, tenants: &[TenantOrders<'_>]) {
        self.faults.clear();
        if tenants.is_empty() {
            return;
        }
        let wanted = tenants
            .iter()
            .map(|it| (&**it.tenant, &it.domain, &it.device));
        for (tenant, segment) in tenants.iter().zip(pass.devices.segments(wanted)) {
            let vni = tenant.tenant.vni;
            match (segment, self.sites.get_mut(&vni)) {
                (Ok(segment), Some(site)) => site.follow(segment, pass.now),
                (Ok(segment), None) => drop(self.sites.insert(vni, Site::new(segment, pass.now))),
                (Err(fault), _) => drop(self.faults.insert(vni, fault.to_string())),
            }
        }
        let sites = self.sites.values();
        let vxlans = BTreeSet::from_iter(sites.map(|it| it.segment.devices.vxlan.index));
        self.tunnels.forget_devices_but(|it| vxlans.contains(&it));
    }

    /// Gives the addresses that cannot be announced since another has their MAC, and why.
    fn take_orders(&mut self, tenants: &[TenantOrders<'_>], now: Time) -> BTreeMap<VipId, String> {
        let left = match self.has_tables.is_none() && !tenants.is_empty() {
            true => self.bridge_table.left_in(HELD),
            false => BTreeMap::new(),
        };
        self.sites.values_mut().for_each(Site::clear_orders);
        let (mut owners, mut clashes) = (BTreeMap::new(), BTreeMap::new());
        for tenant in tenants {
            let vni = tenant.tenant.vni;
            let site = self.sites.get_mut(&vni);
            let Some(site) = site.filter(|_| !self.faults.contains_key(&vni)) else {
                continue;
            };
            for &(id, order) in &tenant.orders {
                let mac = (site.mac(id.address)).unwrap_or_else(|| vip_mac(vni, id.address));
                let owner = *owners.entry(mac).or_insert(id);
                if owner != id {
                    let cause =
                        format!("its MAC {mac} is also that of {owner}; take another address");
                    clashes.insert(id.clone(), cause);
                    continue;
                }
                let adopted = left.get(&mac.0[..]).map(|&until| Lease { until });
                site.order(id.address, mac, order.role, adopted, now);
            }
        }
        clashes
    }

    fn write_tables(&mut self, now: Time) -> Result<()> {
        if self.sites.is_empty() {
            return Ok(());
        }
        self.has_tables = Some(true);
        let (mut bridge, mut arp) = (Elements::new(), Elements::new());
        for site in self.sites.values() {
            site.add_elements(&mut bridge, &mut arp, now);
        }
        let mut was_changed = false;
        for (table, elements, family) in [
            (&mut self.arp_table, arp, "arp"),
            (&mut self.bridge_table, bridge, "bridge"),
        ] {
            was_changed |= table.write(&elements).with_context(|| {
                format!("cannot write the table `{family} evpulse`, which takes nftables' {family} family")
            })?;
        }
        if was_changed {
            tracing::warn!(
                "someone else changed the tables of bridged VIPs, which are now restored"
            );
            self.sites.values_mut().for_each(|it| it.repair(now));
        }
        Ok(())
    }

    fn remove_tables(&mut self) {
        if self.has_tables.replace(false) == Some(false) {
            return;
        }
        for table in [&mut self.bridge_table, &mut self.arp_table] {
            if let Err(error) = table.remove() {
                tracing::warn!("cannot remove a table of bridged VIPs: {error}");
            }
        }
    }

    pub fn next_step(&self) -> Option<Time> {
        self.sites.values().filter_map(Site::next_step).min()
    }

    pub fn is_busy(&self) -> bool {
        self.sites.values().any(Site::is_busy)
    }
}

/// Removes both tables. A failure with one does not spare the other.
pub(super) fn remove() -> Result<()> {
    let [bridge, arp] = [&BRIDGE_RULES, &ARP_RULES].map(table::remove);
    bridge
        .and(arp)
        .context("cannot remove the tables of bridged VIPs")
}
