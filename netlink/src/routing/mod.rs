//! A copy of the routing tables of the watched L3VNIs, and of what their routes name.
//!
//! Events keep it current, except that the kernel removes routes and nexthop objects in silence when a
//! device goes down or loses an address. Such an event puts the tables that it may have changed in doubt,
//! and those are read again.

mod dump;
mod event;
mod peers;
mod table;

use std::collections::{BTreeMap, BTreeSet};
use std::mem;
use std::net::IpAddr;

use evpulse_engine::{Mac, Prefix};

pub(crate) use self::dump::Scope;
pub(crate) use self::event::RoutingEvent;
use self::peers::Outcome;
pub(crate) use self::table::RouteTable;
use crate::wire::{Action, Delivery, Nexthop, Route, RouteHop};

/// What events have done, since it was last taken.
#[derive(Default)]
pub(crate) struct Effects {
    /// The prefixes whose routes have changed, with their tables.
    pub prefixes: Vec<(u32, Prefix)>,
    /// The tables in which any match may differ.
    pub tables: BTreeSet<u32>,
}

#[derive(Default)]
pub(crate) struct RoutingTables {
    /// Only those that have been read.
    tables: BTreeMap<u32, RouteTable>,
    /// All but those that serve FDB rows.
    nexthops: BTreeMap<u32, Nexthop>,
    /// The neighbours of `external` VXLAN devices.
    routers: BTreeMap<(u32, IpAddr), Mac>,
    effects: Effects,
    /// The tables to read again. It may be empty, if only nexthop objects are in doubt.
    doubted: Option<BTreeSet<u32>>,
}

/// No backend has such an address, and every interface has a route to it with the same metric.
fn is_on_link_only(route: &Route) -> bool {
    matches!(route.destination, IpAddr::V6(ip) if ip.is_unicast_link_local() || ip.is_multicast())
        && route.prefix_len >= 8
}

impl RoutingTables {
    pub fn table(&self, id: u32) -> Option<&RouteTable> {
        self.tables.get(&id)
    }

    pub fn nexthop(&self, id: u32) -> Option<&Nexthop> {
        self.nexthops.get(&id)
    }

    pub fn router(&self, device: u32, ip: IpAddr) -> Option<Mac> {
        self.routers.get(&(device, ip)).copied()
    }

    /// The hops of a nexthop object, or of its members if it is a group.
    pub fn hops_of<'a>(&'a self, nexthop: &'a Nexthop) -> impl Iterator<Item = RouteHop> {
        let members = (nexthop.members.iter()).filter_map(|id| self.nexthops.get(id));
        let singles = members.chain(nexthop.members.is_empty().then_some(nexthop));
        singles.map(Nexthop::hop)
    }

    /// The hops of a route, dead ones too.
    pub fn hops<'a>(&'a self, action: &'a Action) -> impl Iterator<Item = RouteHop> {
        let (listed, object) = match &action.delivery {
            Delivery::Hops(hops) => (&hops[..], None),
            Delivery::Object(id) => (&[][..], self.nexthops.get(id)),
            Delivery::Local(_) | Delivery::Refused(_) => (&[][..], None),
        };
        let of_object = object.into_iter().flat_map(|it| self.hops_of(it));
        listed.iter().copied().chain(of_object)
    }

    pub fn apply(&mut self, event: RoutingEvent) {
        self.apply_with(event, false);
    }

    /// Applies an event that the tables may have already, since they were read after it or during it.
    pub fn replay(&mut self, event: RoutingEvent) {
        self.apply_with(event, true);
        self.effects.prefixes.clear();
    }

    fn apply_with(&mut self, event: RoutingEvent, is_replay: bool) {
        match event {
            RoutingEvent::NewRoute(route, flags) => self.edit(route, Some(flags), is_replay),
            RoutingEvent::DeletedRoute(route) => self.edit(route, None, is_replay),
            RoutingEvent::NewNexthop(nexthop) => {
                let old = self.nexthops.insert(nexthop.id, nexthop.clone());
                if old.is_some_and(|old| old != nexthop) {
                    self.note_users(nexthop.id);
                }
            }
            RoutingEvent::DeletedNexthop(id) => {
                self.note_users(id);
                self.nexthops.remove(&id);
                // Its ID may be given to another, which is then no member. The kernel deletes a group
                // along with its last member, and says so.
                for group in self.nexthops.values_mut() {
                    group.members.retain(|&member| member != id);
                }
                self.tables.values_mut().for_each(|table| table.retire(id));
            }
            RoutingEvent::Router { device, ip, mac } => {
                let old = match mac {
                    Some(mac) => self.routers.insert((device, ip), mac),
                    None => self.routers.remove(&(device, ip)),
                };
                if old != mac {
                    self.effects.tables.extend(self.tables.keys());
                }
            }
            RoutingEvent::Impaired { device, address } => {
                let objects = || self.nexthops.values();
                if objects().any(|nexthop| nexthop.gateway.device == device) {
                    self.doubted.get_or_insert_default();
                }
                self.doubt(|routing, action| {
                    action.delivery == Delivery::Local(device)
                        || address.is_some() && action.source == address
                        || routing.hops(action).any(|hop| hop.device == device)
                });
            }
            RoutingEvent::Restored { device } => self.doubt(|routing, action| {
                (routing.hops(action)).any(|hop| hop.device == device && hop.is_dead)
            }),
        }
    }

    /// With no `flags`, it deletes the route.
    fn edit(&mut self, route: Route, flags: Option<u16>, is_replay: bool) {
        let table = self.tables.get_mut(&route.table);
        let Some(table) = table.filter(|_| !is_on_link_only(&route)) else {
            return;
        };
        let prefix = Prefix::new(route.destination, route.prefix_len);
        let (mut peers, is_ipv6) = (
            table.peers(prefix, route.metric),
            route.destination.is_ipv6(),
        );
        let outcome = match flags {
            Some(flags) => peers::add(&mut peers, route.action, flags, is_ipv6),
            None => peers::delete(&mut peers, &route.action, is_ipv6),
        };
        table.set_peers(prefix, route.metric, peers);
        self.effects.prefixes.push((route.table, prefix));
        if outcome == Outcome::Ambiguous || outcome == Outcome::Unexpected && !is_replay {
            self.doubted.get_or_insert_default().insert(route.table);
        }
    }

    /// Notes the tables that use a nexthop object, by itself or in a group.
    fn note_users(&mut self, id: u32) {
        let groups = self.nexthops.values().filter(|it| it.members.contains(&id));
        for id in groups.map(|group| group.id).chain([id]) {
            let users = self.tables.iter().filter(|(_, it)| it.uses_object(id));
            self.effects.tables.extend(users.map(|(&table, _)| table));
        }
    }

    fn doubt(&mut self, is_affected: impl Fn(&Self, &Action) -> bool) {
        let affected: Vec<u32> = (self.tables.iter())
            .filter(|(_, table)| table.actions().any(|action| is_affected(self, action)))
            .map(|(&id, _)| id)
            .collect();
        if !affected.is_empty() {
            self.doubted.get_or_insert_default().extend(affected);
        }
    }

    pub fn take_doubted(&mut self) -> Option<BTreeSet<u32>> {
        self.doubted.take()
    }

    /// Ends a batch of events. Also gives the tables whose routes may lead to other hops than before.
    pub fn settle(&mut self) -> (Effects, BTreeSet<u32>) {
        let effects = mem::take(&mut self.effects);
        let mut with_other_hops = effects.tables.clone();
        for (&id, table) in &mut self.tables {
            table.sweep();
            if mem::take(&mut table.actions_changed) {
                with_other_hops.insert(id);
            }
        }
        (effects, with_other_hops)
    }

    /// Takes what a reading found, and keeps the tables that it did not cover.
    pub fn install(&mut self, read: Self) {
        self.effects.tables.extend(read.tables.keys());
        if (&self.nexthops, &self.routers) != (&read.nexthops, &read.routers) {
            self.effects.tables.extend(self.tables.keys());
        }
        (self.nexthops, self.routers) = (read.nexthops, read.routers);
        self.tables.extend(read.tables);
        if let Some(doubted) = read.doubted {
            self.doubted.get_or_insert_default().extend(doubted);
        }
    }

    /// Forgets what is outside `scope`.
    pub fn restrict(&mut self, scope: &Scope) {
        self.tables.retain(|id, _| scope.tables.contains(id));
        (self.routers).retain(|(device, _), _| scope.tunnels.contains(device));
        if scope.tables.is_empty() {
            *self = Self::default();
        }
    }
}
