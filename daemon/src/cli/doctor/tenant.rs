//! The tenants that this host checks, as the config, the daemon and the kernel have them.

use std::collections::{BTreeMap, BTreeSet};
use std::net::IpAddr;

use evpulse_engine::{
    Fabric, Family, Location, Mac, Path, Reason, RouteMatch, SendMode, Source, SourceState, State,
    Vni,
};
use evpulse_netlink::View;

use super::installation::Installation;
use crate::schema::{BackendStatus, TenantStatus, VipSummary};

pub struct Tenant<'a> {
    pub name: &'a str,
    pub vni: Vni,
    pub l3vni: Option<Vni>,
    /// Only a config gives it.
    pub source: Option<Source>,
    pub send: SendMode,
    pub snat: &'a [IpAddr],
    pub live: Option<&'a TenantStatus>,
    /// Whether nftables balances for it.
    pub is_balanced: bool,
    /// The families of the frontends that it announces.
    pub announced: BTreeSet<Family>,
    /// What the daemon says of their addresses.
    pub vips: Vec<&'a VipSummary>,
    /// The daemon sees this host lose its probes or replies.
    pub has_host_fault: bool,
    /// A backend is listed once for each pool that has it.
    listed: Vec<(IpAddr, Option<&'a BackendStatus>)>,
}

/// How this host reaches a backend.
#[derive(Clone, Copy, PartialEq)]
pub enum Place {
    Local(Mac),
    Bridged(Mac),
    Routed,
    Forwarded,
}

pub struct Backend {
    pub ip: IpAddr,
    pub place: Place,
    pub answer: Answer,
}

#[derive(Clone, Copy, PartialEq)]
pub enum Answer {
    /// It has answered, though perhaps with a refusal.
    Given,
    Silence,
    NotKnown,
}

pub fn all(installation: &Installation) -> Vec<Tenant<'_>> {
    let status = installation.status.as_ref();
    let live = status.iter().flat_map(|status| &status.tenants);
    let live = live.filter(|tenant| tenant.source != SourceState::NotOwner);
    let live: BTreeMap<_, _> = live.map(|tenant| (tenant.vni, tenant)).collect();
    let mut listed = BTreeMap::<&str, Vec<_>>::new();
    for pool in status.iter().flat_map(|status| &status.pools) {
        let backends = pool.backends.iter().map(|it| (it.address.ip(), Some(it)));
        listed.entry(&pool.tenant).or_default().extend(backends);
    }
    let (mut announced, mut vips) = (
        BTreeMap::<&str, BTreeSet<_>>::new(),
        BTreeMap::<&str, Vec<_>>::new(),
    );
    for vip in status.iter().flat_map(|status| &status.vips) {
        announced
            .entry(&vip.tenant)
            .or_default()
            .insert(Family::of(vip.address));
        vips.entry(&vip.tenant).or_default().push(vip);
    }
    let has_host_fault = |name: &str| {
        let mut faults = status.iter().flat_map(|status| &status.host_faults);
        faults.any(|fault| fault.tenant.as_ref().is_none_or(|tenant| tenant == name))
    };
    let Some(config) = &installation.config else {
        let mut outputs = status.iter().flat_map(|status| &status.outputs);
        let has_nftables = outputs.any(|output| output.name == "nftables");
        let pools = status.iter().flat_map(|status| &status.pools);
        let balanced = pools.filter(|it| has_nftables && !it.frontends.is_empty());
        let balanced: BTreeSet<_> = balanced.map(|it| &it.tenant).collect();
        let running = live.into_values().map(|it| Tenant {
            name: &it.name,
            vni: it.vni,
            l3vni: it.l3vni,
            source: None,
            send: it.send,
            snat: &it.snat,
            live: Some(it),
            is_balanced: balanced.contains(&it.name),
            announced: announced.remove(it.name.as_str()).unwrap_or_default(),
            vips: vips.remove(it.name.as_str()).unwrap_or_default(),
            has_host_fault: has_host_fault(&it.name),
            listed: listed.remove(it.name.as_str()).unwrap_or_default(),
        });
        return running.collect();
    };
    let mut has_frontends = BTreeMap::<&str, bool>::new();
    for pool in &config.pools {
        *has_frontends.entry(&pool.tenant).or_default() |= !pool.frontends.is_empty();
        let frontends = pool.frontends.iter().filter(|_| pool.announce);
        (announced.entry(&pool.tenant).or_default())
            .extend(frontends.map(|it| Family::of(it.ip())));
        let backends = pool.backends.iter().map(|it| (it.address().ip(), None));
        listed.entry(&pool.tenant).or_default().extend(backends);
    }
    let own = config.tenants.iter().filter(|it| it.source.is_some());
    let own = own.map(|it| Tenant {
        name: &it.name,
        vni: it.vni,
        l3vni: it.l3vni,
        source: it.source,
        send: it.send,
        snat: &it.snat,
        live: live.get(&it.vni).copied(),
        is_balanced: config.host.outputs.nftables.is_some()
            && has_frontends.get(&*it.name) == Some(&true),
        announced: announced.remove(&*it.name).unwrap_or_default(),
        vips: vips.remove(&*it.name).unwrap_or_default(),
        has_host_fault: has_host_fault(&it.name),
        listed: listed.remove(&*it.name).unwrap_or_default(),
    });
    own.collect()
}

impl Tenant<'_> {
    pub fn has_only_l3vni(&self) -> bool {
        self.l3vni == Some(self.vni)
    }

    pub fn about(&self, what: impl std::fmt::Display) -> String {
        format!("tenant {}: {what}", self.name)
    }

    /// One for each address that has a path.
    pub fn backends(&self, view: &View) -> Vec<Backend> {
        let mut backends = BTreeMap::new();
        for &(ip, live) in &self.listed {
            let Some(place) = self.place(ip, live.and_then(|it| it.mac), view) else {
                continue;
            };
            let answer = Answer::NotKnown;
            let backend = backends.entry(ip).or_insert(Backend { ip, place, answer });
            match live {
                Some(it) if it.rtt_us.is_some() && it.state != State::Unknown => {
                    backend.answer = Answer::Given;
                }
                Some(it) if it.reason == Reason::Timeout && backend.answer != Answer::Given => {
                    backend.answer = Answer::Silence;
                }
                _ => {}
            }
        }
        backends.into_values().collect()
    }

    fn place(&self, ip: IpAddr, known_mac: Option<Mac>, view: &View) -> Option<Place> {
        let neighbour = || {
            view.neighbour(self.vni, ip)
                .filter(|_| !self.has_only_l3vni())
        };
        match (known_mac.or_else(neighbour), view.route(self.vni, ip)) {
            (Some(mac), _) => Some(match view.locate(self.vni, mac)? {
                Location::Local(_) => Place::Local(mac),
                Location::Remote(_) => Place::Bridged(mac),
            }),
            (None, RouteMatch::Routed(Path::Forwarded { .. })) => Some(Place::Forwarded),
            (None, RouteMatch::Routed(_)) => Some(Place::Routed),
            (None, RouteMatch::OwnVni | RouteMatch::NoRoute) => None,
        }
    }
}
