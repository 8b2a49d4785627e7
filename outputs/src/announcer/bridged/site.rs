//! One bridged tenant on this host: it shows each claim the kernel's rows, and takes its steps.

use std::collections::{BTreeMap, BTreeSet};
use std::mem;
use std::net::IpAddr;
use std::time::Duration;

use anyhow::{Context, Result};
use evpulse_ebpf::DiscoverySocket;
use evpulse_engine::packet::Discovery;
use evpulse_engine::vip::{VipReport, VipRole, VipState};
use evpulse_engine::{Family, Interface, Mac, Time};
use evpulse_netlink::Segment;

use super::claim::{Claim, Lease, RowChange, Steps};
use super::link::Link;
use super::missing::{missing, silencing_setting};
use super::rules::{ANSWERED, HELD, LOCAL};
use super::table::{Elements, Value};
use super::tunnels::Tunnels;
use crate::announcer::pass::Pass;
use crate::nftables::netlink::octets;

/// Each question of a search can be a datagram to every VTEP.
const MAX_SEARCHES: usize = 128;
/// The holder's own row and the host's settings are looked at this often, and a failed join retried.
const UPKEEP_INTERVAL: Duration = Duration::from_secs(2);
/// A failure is reported for this long, which outlasts the pause before the next attempt.
const FAILURE_SHOWN: Duration = Duration::from_secs(3);
/// The kernel keeps an address up to 3 s beyond its lease, and the SVI must not speak for it meanwhile.
const ADDRESS_OVERRUN: Duration = Duration::from_secs(5);
const INTERFACE_NAME_LENGTH: usize = 16;

struct Vip {
    mac: Mac,
    /// `None` once it is no longer configured.
    role: Option<VipRole>,
    claim: Claim,
    /// Whether the host had the address after the last pass.
    has_address: bool,
    /// What the claim has asked for in this pass.
    steps: Steps,
    failure: Option<(String, Time)>,
}

impl Vip {
    fn role(&self) -> VipRole {
        self.role.unwrap_or(VipRole::Standby)
    }

    fn fail(&mut self, error: &anyhow::Error, now: Time) {
        self.failure = Some((format!("{error:#}"), now + FAILURE_SHOWN));
    }
}

pub struct Site {
    pub segment: Segment,
    /// There is one while the pair is in the bridge.
    socket: Option<DiscoverySocket>,
    must_join: bool,
    next_upkeep: Time,
    failure: Option<String>,
    silencing_setting: Option<String>,
    vips: BTreeMap<IpAddr, Vip>,
}

impl Site {
    pub fn new(segment: Segment, now: Time) -> Self {
        Self {
            segment,
            socket: None,
            must_join: true,
            next_upkeep: now,
            failure: None,
            silencing_setting: None,
            vips: BTreeMap::new(),
        }
    }

    /// The host's devices have been read again.
    pub fn follow(&mut self, segment: Segment, now: Time) {
        if segment.pair.holder != self.segment.pair.holder {
            self.socket = None;
        }
        let has_moved = (&segment.pair, &segment.devices, segment.holder_mac)
            != (
                &self.segment.pair,
                &self.segment.devices,
                self.segment.holder_mac,
            );
        // A join that fails changes devices too, and must not have itself tried again at once.
        if (has_moved || !segment.has_joined) && !mem::replace(&mut self.must_join, true) {
            self.next_upkeep = now;
        }
        self.segment = segment;
    }

    /// Forgets every order. An address that gets no new one is let go.
    pub fn clear_orders(&mut self) {
        self.vips.values_mut().for_each(|it| it.role = None);
    }

    pub fn mac(&self, ip: IpAddr) -> Option<Mac> {
        Some(self.vips.get(&ip)?.mac)
    }

    /// `adopted` is the lease that an earlier run left.
    pub fn order(
        &mut self,
        ip: IpAddr,
        mac: Mac,
        role: VipRole,
        adopted: Option<Lease>,
        now: Time,
    ) {
        let vip = self.vips.entry(ip).or_insert_with(|| Vip {
            mac,
            role: None,
            claim: Claim::new(adopted, now),
            has_address: adopted.is_some(),
            steps: Steps::default(),
            failure: None,
        });
        vip.role = Some(role);
    }

    /// Shows the claims the answers and the rows, and notes what they ask for.
    pub fn decide(&mut self, pass: &mut Pass<'_>) {
        let now = pass.now;
        let mut searches = self.vips.values().filter(|it| it.claim.is_asking()).count();
        // They are read in every pass, so that an old one answers no new search. None starts a pass.
        let answers = self.socket.iter().flat_map(DiscoverySocket::answers);
        for (mac, ip) in answers.map(Discovery::speaker) {
            if let Some(vip) = self.vips.get_mut(&ip) {
                vip.claim.hear(mac, vip.mac);
            }
        }
        for (&ip, vip) in &mut self.vips {
            let role = vip.role();
            if !vip.claim.order(role, now) {
                continue;
            }
            let sight = (pass.addresses)
                .with_rows(|it| it.sight(&self.segment, (ip, vip.mac), pass.devices));
            match sight {
                Ok(sight) => {
                    let may_search = searches < MAX_SEARCHES && vip.role.is_some();
                    searches -= usize::from(vip.claim.is_asking());
                    vip.steps = vip.claim.step(role, sight, may_search, now);
                    searches += usize::from(vip.claim.is_asking());
                }
                Err(error) => {
                    vip.claim.pause(role, now);
                    vip.fail(&error, now);
                }
            }
        }
    }

    /// Adds its elements to those of the bridge's table and of the ARP table.
    pub fn add_elements(&self, bridge: &mut Elements, arp: &mut Elements, now: Time) {
        for (&ip, vip) in &self.vips {
            let (lease, mac) = (vip.claim.lease(), vip.mac);
            if lease.is_none() && !vip.has_address {
                continue;
            }
            if let Some(Lease { until }) = lease {
                let svi = self.segment.svi_mac;
                bridge.insert((HELD, vip.mac.0.into()), Value { mac: svi, until });
                let answered = ANSWERED[Family::of(ip) as usize];
                bridge.insert(
                    (answered, key(&self.segment.pair.port, ip)),
                    Value { mac, until },
                );
            }
            // An address that is let go is removed only at the end of this pass.
            let until = lease.map_or(Some(now), |it| it.until);
            let until = until.map(|it| it + ADDRESS_OVERRUN);
            for gateway in self.segment.gateways.iter().filter(|_| ip.is_ipv4()) {
                arp.insert((LOCAL, key(gateway, ip)), Value { mac, until });
            }
        }
    }

    /// Has the holder tell clients its MACs again, since they may have learnt others.
    pub fn repair(&mut self, now: Time) {
        self.vips.values_mut().for_each(|it| it.claim.repair(now));
    }

    /// Takes the claims' steps. `tables` says whether the kernel has the elements.
    pub fn act(&mut self, pass: &mut Pass<'_>, tunnels: &mut Tunnels, tables: &Result<()>) {
        let now = pass.now;
        if tables.is_ok() && now >= self.next_upkeep && self.is_wanted() {
            self.next_upkeep = now + UPKEEP_INTERVAL;
            self.failure = self.upkeep(pass).err().map(|it| format!("{it:#}"));
        }
        let socket = self
            .socket
            .as_ref()
            .filter(|_| tables.is_ok() && !self.must_join);
        let segment = &self.segment;
        for (&ip, vip) in &mut self.vips {
            let steps = mem::take(&mut vip.steps);
            if steps.row == Some(RowChange::Remove)
                && let Err(error) =
                    (pass.addresses).with_rows(|it| it.release_mac(segment, vip.mac))
            {
                vip.fail(&error, now);
            }
            let Some(socket) = socket else {
                vip.has_address = false;
                match vip.claim.lease() {
                    Some(_) => vip.claim.abandon(now),
                    None if steps.ask.is_some() => vip.claim.pause(vip.role(), now),
                    None => {}
                }
                continue;
            };
            if let Err(error) = hold(segment, ip, vip, &steps, pass) {
                vip.fail(&error, now);
                continue;
            }
            let mut link = Link {
                segment,
                socket,
                tunnels,
                pass,
            };
            // Clients that miss it find the MAC when they next ask.
            if steps.announce {
                let _ = link.announce(ip, vip.mac);
            }
            let is_deciding = vip.claim.is_about_to_take(now);
            if let Some(Err(error)) = steps.ask.map(|it| link.ask(ip, &it, is_deciding)) {
                vip.claim.pause(vip.role(), now);
                if vip.claim.lease().is_none() {
                    vip.fail(&error, now);
                }
            }
        }
        // Where the rows cannot be read, the devices have gone and the rows with them.
        self.vips.retain(|_, it| {
            let has_failed = it.failure.as_ref().is_some_and(|it| now < it.1);
            it.role.is_some()
                || it.claim.lease().is_some()
                || !(it.claim.is_released() || has_failed)
        });
    }

    fn upkeep(&mut self, pass: &mut Pass<'_>) -> Result<()> {
        let segment = &self.segment;
        self.silencing_setting = silencing_setting(segment);
        if !self.must_join {
            return pass.addresses.with_rows(|it| it.pin_holder(segment));
        }
        let macs = BTreeSet::from_iter(self.vips.values().map(|it| it.mac));
        pass.addresses.with_rows(|it| it.join(segment, &macs))?;
        if self.socket.is_none() {
            let holder = &segment.pair.holder;
            let socket = DiscoverySocket::open(holder.index).with_context(|| {
                format!(
                    "cannot open a packet socket on {}, which takes CAP_NET_RAW",
                    holder.name
                )
            });
            self.socket = Some(socket?);
        }
        self.must_join = false;
        // A port that has left its bridge has lost its rows.
        self.vips
            .values_mut()
            .for_each(|it| it.claim.look_again(pass.now));
        Ok(())
    }

    fn is_wanted(&self) -> bool {
        self.vips.values().any(|it| it.role.is_some())
    }

    pub fn is_empty(&self) -> bool {
        self.vips.is_empty()
    }

    pub fn is_busy(&self) -> bool {
        (self.vips.values()).any(|it| it.role.is_none() || it.claim.is_leaving())
    }

    pub fn next_step(&self) -> Option<Time> {
        self.vips.values().map(|it| it.claim.next_step()).min()
    }

    pub fn report(&self, ip: IpAddr, now: Time) -> Option<VipReport> {
        let vip = self.vips.get(&ip)?;
        let mut report = vip.claim.report(now);
        let own = vip.failure.as_ref().filter(|it| now < it.1).map(|it| &it.0);
        match self.failure.as_ref().or(own) {
            Some(cause) if report.state == VipState::Announced => {
                report.missing.push(cause.clone())
            }
            Some(cause) => report.state = VipState::Failed(cause.clone()),
            None => {}
        }
        let setting = self.silencing_setting.as_deref();
        let faults = missing(ip, &self.segment, setting);
        report.is_impaired = !faults.is_empty();
        report.missing.extend(faults);
        report.vtep = self.segment.devices.local;
        Some(report)
    }
}

fn key(device: &Interface, ip: IpAddr) -> Vec<u8> {
    let mut key = device.name.clone().into_bytes();
    key.resize(INTERFACE_NAME_LENGTH, 0);
    key.extend(octets(ip));
    key
}

/// Gives the host the address if the claim has a lease, and only then has the MAC advertised.
fn hold(
    segment: &Segment,
    ip: IpAddr,
    vip: &mut Vip,
    steps: &Steps,
    pass: &mut Pass<'_>,
) -> Result<()> {
    let (place, now) = (segment.pair.place(), pass.now);
    vip.has_address = vip.claim.lease().is_some();
    let Some(Lease { until }) = vip.claim.lease() else {
        return Ok(());
    };
    pass.addresses.keep(place, ip);
    if vip.claim.is_renewed() {
        let held = pass.addresses.hold(place, ip, until, now);
        if held.is_err() && !pass.addresses.has(place, ip) {
            vip.claim.abandon(now);
        }
        held?;
    }
    if steps.row == Some(RowChange::Write) {
        let taken = pass.addresses.with_rows(|it| it.take_mac(segment, vip.mac));
        taken.inspect_err(|_| vip.claim.abandon(now))?;
    }
    Ok(())
}
