//! Announcers on a fabric with MAC mobility, for the hosts of a cluster.

use std::collections::BTreeMap;
use std::net::{IpAddr, SocketAddr};
use std::time::Duration;

use evpulse_engine::node::{Balancing, Input};
use evpulse_engine::vip::{VipId, VipMode, VipReport, VipRole, VipState, VipStatus};
use evpulse_engine::{Pool, Time};

use crate::node::cluster::Cluster;
use crate::node::host::*;
use crate::world::ms;

const STEP_MS: u64 = 50;

pub fn vip(number: u8) -> VipId {
    VipId {
        tenant: "blue".into(),
        address: IpAddr::from([203, 0, 113, number]),
    }
}

pub fn vtep(index: usize) -> IpAddr {
    IpAddr::from([192, 0, 2, index as u8])
}

/// A pool of the backends 0 and 2, which announces `vip(number)`.
pub fn announced(number: u8) -> Pool {
    Pool {
        frontends: vec![SocketAddr::new(vip(number).address, 80)],
        announce: true,
        ..pool(&format!("web{number}"), [0, 2])
    }
}

/// Tells the node that its output has every frontend that it was given.
pub fn put_in_force(host: &mut Host) {
    let pools = host.local.values().map(|it| &it.pool);
    let frontends = pools
        .filter(|it| it.announce)
        .flat_map(|pool| (pool.frontends.iter()).map(|&frontend| (pool.name.clone(), frontend)));
    host.handle(Input::InForce(frontends.collect()));
}

pub fn report(host: &mut Host, id: &VipId, state: VipState) {
    let report = VipReport {
        state,
        ..VipReport::default()
    };
    host.handle(Input::Vips(vec![(id.clone(), report)]));
}

pub fn status(host: &Host, number: u8) -> VipStatus {
    let view = host.node.vip(&vip(number), host.now());
    view.expect("it is configured").status
}

/// A host's rows for a VIP.
#[derive(Clone, Copy)]
struct Rows {
    until: Option<Time>,
    /// The highest wins.
    sequence: u32,
}

pub struct VipFleet {
    pub cluster: Cluster,
    rows: BTreeMap<(VipId, usize), Rows>,
    /// The hosts that report a fault of their own.
    pub impaired: Vec<usize>,
    /// How often some host has taken a MAC.
    pub takings: u32,
}

impl VipFleet {
    /// Every host has the pools, and no time has passed since.
    pub fn new(seed: u64, hosts: u8, pools: impl IntoIterator<Item = Pool>) -> Self {
        let changes = Vec::from_iter(pools.into_iter().map(put));
        let mut cluster = Cluster::new(seed, hosts, 4, &[]);
        for host in cluster.hosts() {
            host.reload(|it| {
                (it.has_local_outputs, it.balancing) = (true, Balancing::PoolsWithFrontends);
            });
            host.configure(changes.clone());
            put_in_force(host);
        }
        Self {
            cluster,
            rows: BTreeMap::new(),
            impaired: Vec::new(),
            takings: 0,
        }
    }

    /// The same with `count` VIPs, which have their holders.
    pub fn running(seed: u64, hosts: u8, count: u8) -> Self {
        let mut fleet = Self::new(seed, hosts, (0..count).map(announced));
        fleet.run(seconds(8));
        fleet
    }

    pub fn host(&mut self, index: usize) -> &mut Host {
        &mut self.cluster.members[index].host
    }

    /// The hosts whose kernel has the address now.
    pub fn announcers(&self, number: u8) -> Vec<usize> {
        let is_live = |rows: &Rows| rows.until.is_none_or(|it| it > self.cluster.now());
        let rows = self.rows.iter().filter(|it| it.0.0 == vip(number));
        rows.filter(|it| is_live(it.1)).map(|it| it.0.1).collect()
    }

    /// The host that clients reach, if that serves them.
    pub fn holder(&self, number: u8) -> Option<usize> {
        (self.winner(&vip(number))).filter(|it| self.announcers(number).contains(it))
    }

    fn winner(&self, id: &VipId) -> Option<usize> {
        let rows = self.rows.iter().filter(|it| it.0.0 == *id);
        rows.max_by_key(|it| it.1.sequence).map(|it| it.0.1)
    }

    pub fn run(&mut self, span: Duration) {
        self.run_checking(span, |_| {});
    }

    pub fn run_checking(&mut self, span: Duration, mut check: impl FnMut(&Self)) {
        for _ in 0..span.as_millis() as u64 / STEP_MS {
            self.cluster.run_checking(ms(STEP_MS), |_| {});
            for index in 0..self.cluster.members.len() {
                if self.cluster.members[index].alive {
                    self.carry_out(index);
                }
            }
            check(self);
        }
    }

    pub fn carry_out(&mut self, index: usize) {
        let now = self.cluster.now();
        for (id, order) in self.host(index).vip_orders.clone() {
            let is_routed = VipMode::of(&order.tenant) == VipMode::Routed;
            let (key, winner) = ((id.clone(), index), self.winner(&id));
            let answering = winner.and_then(|it| self.rows.get(&(id.clone(), it)));
            let peer_answers = !is_routed
                && winner != Some(index)
                && answering.is_some_and(|it| it.until.is_none_or(|until| until > now));
            match order.role {
                VipRole::Undecided => {}
                VipRole::Announce {
                    until,
                    elected_until,
                } if !peer_answers || elected_until.is_some_and(|it| it > now) => {
                    self.takings += u32::from(winner != Some(index));
                    let sequence = self.takings;
                    self.rows.insert(key.clone(), Rows { until, sequence });
                }
                VipRole::Standby | VipRole::Announce { .. } => drop(self.rows.remove(&key)),
            }
            let state = match (self.rows.contains_key(&key), peer_answers) {
                (true, _) => VipState::Announced,
                (false, true) => VipState::HeldByPeer,
                (false, false) => VipState::Ready,
            };
            // A host that has a routed address is given no other host's route to it.
            let others = self.rows.keys().filter(|it| it.0 == id);
            let others = others.filter(|_| is_routed && state != VipState::Announced);
            let report = VipReport {
                others: others.map(|it| vtep(it.1)).collect(),
                state,
                vtep: Some(vtep(index)),
                is_impaired: self.impaired.contains(&index),
                ..VipReport::default()
            };
            let host = self.host(index);
            if (host.node.vip(&id, now)).is_some_and(|it| it.report != report) {
                host.handle(Input::Vips(vec![(id, report)]));
            }
        }
    }
}
