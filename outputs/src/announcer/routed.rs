//! The addresses of routed tenants. Each is an address in the tenant's VRF, which the routing daemon
//! redistributes as a connected route.

use std::collections::BTreeMap;
use std::mem;
use std::net::IpAddr;
use std::time::{Duration, Instant};

use anyhow::Result;
use evpulse_engine::Time;
use evpulse_engine::vip::{VipId, VipOrder, VipReport, VipRole, VipState};
use evpulse_netlink::{VipPlace, VipSighting};

use super::pass::{Pass, TenantOrders};

/// Routes and neighbours change too often to follow, so those of an address that is not announced are
/// looked up this often, or less often if that takes more than 1 part in `LOOK_SHARE` of a core.
const LOOK_INTERVAL: Duration = Duration::from_secs(1);
const LOOK_SHARE: u32 = 50;
/// Further looks wait for the next pass, so that renewals do not wait for them.
const TIME_FOR_LOOKS: Duration = Duration::from_millis(50);
/// The stations of a subnet are asked for an address this often, and have this long to answer.
const ASK_INTERVAL: Duration = Duration::from_secs(30);
const ANSWER_TIME: Duration = Duration::from_millis(300);
/// A withdrawn address stays local for this long, while the withdrawal reaches the other hosts.
const LINGER_TIME: Duration = Duration::from_secs(1);
/// The kernel takes a moment to make a new IPv6 address local, so the old one stays for this long.
const OVERLAP_TIME: Duration = Duration::from_millis(20);

#[derive(Default)]
struct Vip {
    /// The SVI in whose subnet it is.
    subnet: Option<VipPlace>,
    asked_at: Option<Time>,
    /// When the answers to the first request have come.
    first_answer: Option<Time>,
    has_looked: bool,
    sighting: VipSighting,
    /// `None` until the first look, and while it is announced.
    next_look: Option<Time>,
    /// Where it is announced, and where it would linger.
    announced: Option<(VipPlace, VipPlace)>,
}

struct Lingering {
    since: Time,
    former: VipPlace,
}

#[derive(Default)]
pub struct Routed {
    vips: BTreeMap<VipId, Vip>,
    lingering: BTreeMap<(VipPlace, IpAddr), Lingering>,
    next_step: Option<Time>,
}

/// One pass over the addresses.
struct Step<'a, 'b> {
    pass: &'a mut Pass<'b>,
    count: u32,
    time_looking: Duration,
    next: Option<Time>,
}

impl Routed {
    /// With `lingers`, a program on this host accepts the connections, and so needs the address.
    pub fn step(
        &mut self,
        pass: &mut Pass<'_>,
        tenants: &[TenantOrders<'_>],
        lingers: bool,
    ) -> Vec<(VipId, VipReport)> {
        let mut step = Step {
            pass,
            count: tenants.iter().map(|it| it.orders.len() as u32).sum(),
            time_looking: Duration::ZERO,
            next: None,
        };
        let (mut known, mut reports, mut withdrawn) =
            (mem::take(&mut self.vips), Vec::new(), Vec::new());
        for tenant in tenants {
            for &(id, order) in &tenant.orders {
                let old = known.remove(id);
                let is_new = old.is_none();
                let mut vip = old.unwrap_or_default();
                if is_new || step.pass.devices_changed {
                    vip.move_to(step.pass.devices.subnet_place(id.address, &tenant.domain));
                }
                let before = vip.announced;
                let state = step.carry_out(&mut vip, id.address, order, tenant);
                withdrawn.extend(
                    before
                        .filter(|_| vip.announced.is_none())
                        .map(|it| (id.address, it)),
                );
                let report = VipReport {
                    state: state.unwrap_or_else(|error| VipState::Failed(error.to_string())),
                    others: vip.sighting.vteps.iter().copied().collect(),
                    ..VipReport::default()
                };
                reports.push((id.clone(), report));
                self.vips.insert(id.clone(), vip);
            }
        }
        withdrawn.extend(
            known
                .into_iter()
                .filter_map(|(id, it)| Some((id.address, it.announced?))),
        );
        for (ip, (former, dormant)) in withdrawn {
            if lingers && step.pass.addresses.has(former, ip) {
                let since = step.pass.now;
                self.lingering
                    .insert((dormant, ip), Lingering { since, former });
            }
        }
        (self.lingering).retain(|&(place, ip), it| step.linger(place, ip, it));
        self.next_step = step.next;
        reports
    }

    pub fn next_step(&self) -> Option<Time> {
        self.next_step
    }

    pub fn is_busy(&self) -> bool {
        !self.lingering.is_empty()
    }
}

impl Vip {
    fn move_to(&mut self, subnet: Option<VipPlace>) {
        if mem::replace(&mut self.subnet, subnet) != subnet {
            (self.asked_at, self.first_answer, self.next_look) = (None, None, None);
        }
    }

    fn conflict(&self, order: &VipOrder) -> Option<String> {
        if let Some(holder) = &self.sighting.holder {
            return Some(holder.to_string());
        }
        let peers = order.peers.as_ref()?;
        let stranger = self.sighting.vteps.iter().find(|it| !peers.contains(it))?;
        Some(format!(
            "VTEP {stranger} has a host route for it, and is no host of the fleet that has this address"
        ))
    }
}

impl Step<'_, '_> {
    fn wake_at(&mut self, time: Time) {
        self.next = Some(time.min(self.next.unwrap_or(time)));
    }

    fn carry_out(
        &mut self,
        vip: &mut Vip,
        ip: IpAddr,
        order: &VipOrder,
        tenant: &TenantOrders<'_>,
    ) -> Result<VipState> {
        let (own, now) = (tenant.device.place(), self.pass.now);
        let place = vip.subnet.unwrap_or(own);
        let before = vip.announced.take().map(|it| it.0);
        // It has another place for a moment when a subnet has come or gone around it.
        let mut places = [Some(place), Some(own), before].into_iter().flatten();
        let held_at = places.find(|&it| self.pass.addresses.has(it, ip));
        let announced = match (order.role, held_at) {
            (VipRole::Undecided, Some(held_at)) => {
                self.pass.addresses.keep(held_at, ip);
                held_at
            }
            (VipRole::Undecided | VipRole::Standby, _) => {
                return self.search(vip, ip, order, tenant, false);
            }
            (VipRole::Announce { until, .. }, _) => {
                if held_at.is_none() {
                    match self.search(vip, ip, order, tenant, true)? {
                        VipState::Ready => {}
                        state => return Ok(state),
                    }
                }
                self.pass.addresses.hold(place, ip, until, now)?;
                place
            }
        };
        vip.announced = Some((announced, tenant.device.dormant_place()));
        // The routing daemon installs no other host's route while this one has the address.
        (vip.sighting, vip.next_look) = (VipSighting::default(), None);
        // Nobody else had it, so a repair need not wait for answers.
        (vip.has_looked, vip.first_answer) = (true, Some(now));
        Ok(VipState::Announced)
    }

    /// Looks for another holder if that is due. Before a start it is, unless the last look found one.
    fn search(
        &mut self,
        vip: &mut Vip,
        ip: IpAddr,
        order: &VipOrder,
        tenant: &TenantOrders<'_>,
        is_starting: bool,
    ) -> Result<VipState> {
        let now = self.pass.now;
        if let Some(subnet) = vip.subnet {
            if (vip.asked_at).is_none_or(|it| now.since(it) >= ASK_INTERVAL) {
                self.pass.addresses.with_rows(|it| it.ask_for(ip, subnet))?;
                vip.asked_at = Some(now);
                vip.first_answer = vip.first_answer.or(Some(now + ANSWER_TIME));
            }
            if let Some(time) = vip.first_answer.filter(|&it| now < it) {
                self.wake_at(time);
                return Ok(VipState::Checking);
            }
        }
        let conflict = vip.conflict(order);
        let is_due =
            (vip.next_look).is_none_or(|it| it <= now) || (is_starting && conflict.is_none());
        if is_due && self.time_looking > TIME_FOR_LOOKS {
            self.wake_at(now);
            if conflict.is_none() && is_starting {
                return Ok(VipState::Checking);
            }
        } else if is_due {
            let (start, devices) = (Instant::now(), self.pass.devices);
            let sighting = (self.pass.addresses).with_rows(|it| {
                it.sighting((tenant.tenant.vni, ip), &tenant.domain, vip.subnet, devices)
            });
            let time = start.elapsed();
            self.time_looking += time;
            vip.sighting = sighting?;
            vip.has_looked = true;
            vip.next_look =
                Some(now + (time * self.count * LOOK_SHARE).clamp(LOOK_INTERVAL, ASK_INTERVAL));
        }
        Ok(match vip.conflict(order) {
            Some(holder) => VipState::Conflict(holder),
            None if vip.has_looked => VipState::Ready,
            None => VipState::Checking,
        })
    }

    /// Keeps a withdrawn address on the dormant device, and says whether it goes on doing so.
    fn linger(
        &mut self,
        place: VipPlace,
        ip: IpAddr,
        &Lingering { since, former }: &Lingering,
    ) -> bool {
        let (now, end) = (self.pass.now, since + LINGER_TIME);
        let stays = now < end
            && place.is_current(self.pass.devices)
            && self.pass.addresses.hold(place, ip, Some(end), now).is_ok();
        if stays && now < since + OVERLAP_TIME {
            self.pass.addresses.keep(former, ip);
            self.wake_at(since + OVERLAP_TIME);
        } else if stays {
            self.wake_at(end);
        }
        stays
    }
}
