//! The underlay's routes to the VTEPs, which tell the uplinks and direct mode's next hops.

use std::collections::{BTreeMap, BTreeSet};
use std::net::IpAddr;

use super::{Command, Commands, LinkQuery};
use crate::message::{self, ProberCommand};
use crate::{FabricView, Hop, Nic, UnderlayRoute, Vni};

/// Routes that one job looks up.
const LOOKUPS: usize = 32;
/// VTEPs whose routes tell whether a link carries traffic. One alone could leave meanwhile.
const VTEPS_FOR_A_LINK: usize = 4;

struct Vtep {
    /// This host's own VTEP address in a tenant that has this one.
    local: Option<IpAddr>,
    route: Option<UnderlayRoute>,
    /// What the prober was last told.
    told: Option<message::Route>,
}

#[derive(Default)]
pub(super) struct Routes {
    vteps: BTreeMap<IpAddr, Vtep>,
    unread: BTreeSet<IpAddr>,
    looking_up: bool,
    /// Some VTEP has had a next hop, so this is an underlay whose next hops can be read.
    has_had_next_hop: bool,
}

impl Routes {
    /// Follows the VTEPs of these tenants, and no others.
    pub fn follow(
        &mut self,
        vnis: impl Iterator<Item = Vni>,
        view: &impl FabricView,
        commands: &mut Commands,
    ) {
        let mut old = std::mem::take(&mut self.vteps);
        for vni in vnis {
            let local = view.devices(vni).ok().and_then(|devices| devices.local);
            for &address in view.known_vteps(vni).iter() {
                self.vteps.entry(address).or_insert_with(|| {
                    let (route, told) = (None, None);
                    let mut vtep = old.remove(&address).unwrap_or(Vtep { local, route, told });
                    if std::mem::replace(&mut vtep.local, local) != local || vtep.route.is_none() {
                        self.unread.insert(address);
                    }
                    vtep
                });
            }
        }
        for address in old.into_keys() {
            self.unread.remove(&address);
            commands.push_back(Command::Prober(ProberCommand::Route(address, None)));
        }
    }

    pub fn follows(&self, vteps: &[IpAddr]) -> bool {
        vteps.iter().all(|vtep| self.vteps.contains_key(vtep))
    }

    pub fn invalidate(&mut self) {
        self.unread.extend(self.vteps.keys());
    }

    pub fn is_current(&self) -> bool {
        self.unread.is_empty() && !self.looking_up
    }

    /// Starts a lookup of some of the routes that may be out of date.
    pub fn look_up(&mut self, commands: &mut Commands) {
        if self.looking_up || self.unread.is_empty() {
            return;
        }
        let unread = std::iter::from_fn(|| self.unread.pop_first()).take(LOOKUPS);
        let lookups = unread.map(|address| (address, self.vteps[&address].local));
        commands.push_back(Command::LookUpRoutes(lookups.collect()));
        self.looking_up = true;
    }

    pub fn take(&mut self, routes: Vec<(IpAddr, Option<UnderlayRoute>)>, commands: &mut Commands) {
        self.looking_up = false;
        let mut lost_a_hop = false;
        for (address, route) in routes {
            let Some(vtep) = self.vteps.get_mut(&address) else {
                continue;
            };
            let hops = route.as_ref().map_or(&[][..], |route| &route.hops);
            let mut old_hops = vtep.route.iter().flat_map(|route| &route.hops);
            lost_a_hop |= old_hops.any(|hop| !hops.contains(hop));
            self.has_had_next_hop |= !hops.is_empty();
            vtep.route = route;
        }
        if lost_a_hop {
            commands.push_back(Command::Prober(ProberCommand::LocalFault));
        }
    }

    /// Gives the prober the next hops on NICs that it `can_send` on.
    pub fn tell(&mut self, can_send: impl Fn(u32) -> bool, xdp_tx: bool, commands: &mut Commands) {
        for (&address, vtep) in &mut self.vteps {
            let route = vtep.route.as_ref().map(|route| message::Route {
                source: route.source,
                hops: route
                    .hops
                    .iter()
                    .copied()
                    .filter(|hop| can_send(hop.nic))
                    .collect(),
                // A NIC that strips a VLAN tag hides it from the filter, whose RST would lack it.
                resets_in_xdp: xdp_tx && route.hops.iter().all(|hop| hop.vlan.is_none()),
            });
            if vtep.told != route {
                vtep.told.clone_from(&route);
                commands.push_back(Command::Prober(ProberCommand::Route(address, route)));
            }
        }
    }

    /// `None` if there is no route to `vtep`.
    pub fn nics_towards(&self, vtep: IpAddr) -> Option<&[Nic]> {
        Some(&self.vteps.get(&vtep)?.route.as_ref()?.nics)
    }

    pub fn nics(&self) -> impl Iterator<Item = &Nic> {
        let routes = self.vteps.values().filter_map(|vtep| vtep.route.as_ref());
        routes.flat_map(|route| &route.nics)
    }

    /// Gives `query` some VTEPs whose routes lead over its NIC, and says whether it has any. If
    /// none is known now, it keeps those that it had.
    pub fn name_vteps(&self, query: &mut LinkQuery) -> bool {
        let has_nic =
            |route: &UnderlayRoute| route.nics.iter().any(|it| it.index == query.nic.index);
        let over_nic = self.vteps.iter();
        let over_nic = over_nic.filter(|(_, vtep)| vtep.route.as_ref().is_some_and(has_nic));
        let over_nic = over_nic.map(|(&address, vtep)| (address, vtep.local));
        let vteps: Vec<_> = over_nic.take(VTEPS_FOR_A_LINK).collect();
        if !vteps.is_empty() {
            query.vteps = vteps;
        }
        !query.vteps.is_empty()
    }

    fn hops(&self) -> impl Iterator<Item = &Hop> {
        let routes = self.vteps.values().filter_map(|vtep| vtep.route.as_ref());
        routes.flat_map(|route| &route.hops)
    }

    /// Whether some VTEP has a next hop on another NIC than this.
    pub fn has_way_without(&self, nic: u32) -> bool {
        self.hops().any(|hop| hop.nic != nic)
    }

    /// Whether some VTEP has a next hop on this NIC.
    pub fn has_way_over(&self, nic: u32) -> bool {
        self.hops().any(|hop| hop.nic == nic)
    }

    /// The same for a next hop in a VLAN.
    pub fn has_tagged_way_over(&self, nic: u32) -> bool {
        self.hops().any(|hop| hop.nic == nic && hop.vlan.is_some())
    }

    /// Whether no VTEP can be reached, which says more about this host than about them.
    pub fn cut_off(&self) -> bool {
        let reachable = |vtep: &Vtep| {
            vtep.route
                .as_ref()
                .is_some_and(|route| !route.hops.is_empty())
        };
        self.has_had_next_hop && !self.vteps.is_empty() && !self.vteps.values().any(reachable)
    }
}
