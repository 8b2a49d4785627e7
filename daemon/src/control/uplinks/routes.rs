//! The underlay's routes to the VTEPs, which tell the uplinks and direct mode's next hops.

use std::collections::{BTreeMap, BTreeSet};
use std::net::IpAddr;
use std::pin::Pin;
use std::time::Duration;

use evpulse_engine::message::{self, ProberCommand};
use evpulse_engine::{Nic, UnderlayRoute, Vni};
use evpulse_netlink::{Fabric, View};
use futures_util::FutureExt;
use tokio::time::{Instant, timeout_at};

use crate::probe::Probe;

/// Lookups in one step of the control loop.
const LOOKUPS: usize = 32;
/// How long a step waits for them. The kernel's lock can hold one up for seconds.
pub const PATIENCE: Duration = Duration::from_millis(10);

type Lookup = Pin<Box<dyn Future<Output = evpulse_netlink::Result<UnderlayRoute>> + Send>>;

struct Vtep {
    /// This host's own VTEP address in a tenant that has this one.
    local: Option<IpAddr>,
    route: Option<UnderlayRoute>,
    /// What the prober was last told.
    told: Option<message::Route>,
}

#[derive(Default)]
pub struct Routes {
    vteps: BTreeMap<IpAddr, Vtep>,
    unread: BTreeSet<IpAddr>,
    /// A lookup that an earlier step did not see the end of.
    overdue: Option<(IpAddr, Lookup)>,
    /// Some VTEP has had a next hop, so this is an underlay whose next hops can be read.
    legible: bool,
}

impl Routes {
    /// Follows the VTEPs of these tenants, and no others.
    pub fn follow(&mut self, vnis: &BTreeSet<Vni>, view: &View, probe: &mut Probe) {
        let mut old = std::mem::take(&mut self.vteps);
        for &vni in vnis {
            let local = view.segment(vni).ok().and_then(|segment| segment.local);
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
            probe.command(ProberCommand::Route(address, None));
        }
    }

    pub fn follows(&self, vteps: &[IpAddr]) -> bool {
        vteps.iter().all(|vtep| self.vteps.contains_key(vtep))
    }

    pub fn doubt_all(&mut self) {
        self.unread.extend(self.vteps.keys());
    }

    pub fn is_current(&self) -> bool {
        self.unread.is_empty() && !self.is_held_up()
    }

    pub fn is_held_up(&self) -> bool {
        self.overdue.is_some()
    }

    /// Looks up some of the routes that are in doubt.
    pub async fn read(&mut self, fabric: &Fabric, probe: &mut Probe) {
        let mut lost_a_hop = false;
        let deadline = Instant::now() + PATIENCE;
        for _ in 0..LOOKUPS {
            let Some((address, route)) = self.look_up(fabric, deadline).await else {
                break;
            };
            let Some(vtep) = self.vteps.get_mut(&address) else {
                continue;
            };
            let route = route.inspect_err(|error| tracing::debug!("{error}")).ok();
            let hops = route.as_ref().map_or(&[][..], |route| &route.hops);
            let mut old_hops = vtep.route.iter().flat_map(|route| &route.hops);
            lost_a_hop |= old_hops.any(|hop| !hops.contains(hop));
            self.legible |= !hops.is_empty();
            vtep.route = route;
        }
        if lost_a_hop {
            probe.command(ProberCommand::LocalFault);
        }
    }

    /// The next route in doubt, unless there is none or the kernel is late with it.
    async fn look_up(
        &mut self,
        fabric: &Fabric,
        deadline: Instant,
    ) -> Option<(IpAddr, evpulse_netlink::Result<UnderlayRoute>)> {
        let (route, address, lookup) = match self.overdue.take() {
            Some((address, mut lookup)) => ((&mut lookup).now_or_never(), address, lookup),
            None => {
                let (address, kernel) = (self.unread.pop_first()?, fabric.kernel());
                let local = self.vteps.get(&address).and_then(|vtep| vtep.local);
                let mut lookup: Lookup =
                    Box::pin(async move { kernel.route(address, local).await });
                (
                    timeout_at(deadline, &mut lookup).await.ok(),
                    address,
                    lookup,
                )
            }
        };
        if route.is_none() {
            self.overdue = Some((address, lookup));
        }
        Some((address, route?))
    }

    /// Gives the prober the next hops on NICs that it `can_send` on.
    pub fn tell(&mut self, can_send: impl Fn(u32) -> bool, probe: &mut Probe) {
        for (&address, vtep) in &mut self.vteps {
            let route = vtep.route.as_ref().map(|route| message::Route {
                source: route.source,
                hops: route
                    .hops
                    .iter()
                    .copied()
                    .filter(|hop| can_send(hop.nic))
                    .collect(),
            });
            if vtep.told != route {
                vtep.told.clone_from(&route);
                probe.command(ProberCommand::Route(address, route));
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

    /// Whether no VTEP can be reached, which says more about this host than about them.
    pub fn cut_off(&self) -> bool {
        let reachable = |vtep: &Vtep| {
            vtep.route
                .as_ref()
                .is_some_and(|route| !route.hops.is_empty())
        };
        self.legible && !self.vteps.is_empty() && !self.vteps.values().any(reachable)
    }
}
