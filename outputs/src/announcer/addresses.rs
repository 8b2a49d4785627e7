//! The addresses that this daemon has in the kernel. One that no mode asks for in a pass is removed.

use std::collections::{BTreeMap, BTreeSet};
use std::net::IpAddr;
use std::sync::Arc;

use anyhow::Result;
use evpulse_engine::Time;
use evpulse_netlink::{HostDevices, VipAddress, VipPlace, VipRows};

use super::lifetime::Lifetime;

struct Held {
    lifetime: Lifetime,
    is_wanted: bool,
}

pub struct Addresses {
    owner: Arc<str>,
    rows: Option<VipRows>,
    held: BTreeMap<VipAddress, Held>,
    next_renewal: Option<Time>,
}

fn at(place: VipPlace, ip: IpAddr) -> VipAddress {
    let device = place.device;
    VipAddress { device, ip }
}

impl Addresses {
    pub fn new(owner: Arc<str>) -> Self {
        Self {
            owner,
            rows: None,
            held: BTreeMap::new(),
            next_renewal: None,
        }
    }

    /// Runs `call` on sockets that have had no error.
    pub fn with_rows<T>(
        &mut self,
        call: impl FnOnce(&mut VipRows) -> evpulse_netlink::Result<T>,
    ) -> Result<T> {
        let mut rows = (self.rows.take()).map_or_else(|| VipRows::open(&self.owner), Ok)?;
        let result = call(&mut rows)?;
        self.rows = Some(rows);
        Ok(result)
    }

    /// Takes up what an earlier run left, and forgets what has lapsed or been removed.
    pub fn follow(&mut self, devices: &HostDevices) -> Result<()> {
        let present = BTreeSet::from_iter(self.with_rows(|it| Ok(it.addresses(devices)))?);
        self.held.retain(|it, _| present.contains(it));
        for address in present {
            self.held.entry(address).or_insert(Held {
                lifetime: Lifetime::Unknown,
                is_wanted: false,
            });
        }
        Ok(())
    }

    pub fn has(&self, place: VipPlace, ip: IpAddr) -> bool {
        self.held.contains_key(&at(place, ip))
    }

    pub fn has_any_on(&self, device: u32) -> bool {
        let ip = std::net::Ipv4Addr::UNSPECIFIED.into();
        let first = self.held.range(VipAddress { device, ip }..).next();
        first.is_some_and(|it| it.0.device == device)
    }

    pub fn ips(&self) -> BTreeSet<IpAddr> {
        self.held.keys().map(|it| it.ip).collect()
    }

    pub fn is_empty(&self) -> bool {
        self.held.is_empty()
    }

    /// Has the address stay as it is, and says whether there is one.
    pub fn keep(&mut self, place: VipPlace, ip: IpAddr) -> bool {
        let held = self.held.get_mut(&at(place, ip));
        held.map(|it| it.is_wanted = true).is_some()
    }

    /// Writes, renews or repairs the address if that is due. Look for another holder first.
    pub fn hold(
        &mut self,
        place: VipPlace,
        ip: IpAddr,
        until: Option<Time>,
        now: Time,
    ) -> Result<()> {
        let address = at(place, ip);
        let is_there = self.keep(place, ip);
        let renewal =
            (self.held.get(&address)).map_or(Some(now), |it| it.lifetime.renewal(until, now));
        if renewal.is_none_or(|it| it > now) {
            self.next_renewal = self.next_renewal.into_iter().chain(renewal).min();
            return Ok(());
        }
        let (seconds, lifetime) = Lifetime::for_order(until, now);
        self.with_rows(|rows| match is_there {
            true => rows.renew_address(address, seconds),
            false => rows.add_address(address, seconds),
        })?;
        let is_wanted = true;
        self.held.insert(
            address,
            Held {
                lifetime,
                is_wanted,
            },
        );
        Ok(())
    }

    /// Removes the addresses that were neither held nor kept. It tries all, and gives the first failure.
    pub fn end_pass(&mut self) -> Result<()> {
        let unwanted = self.held.iter().filter(|it| !it.1.is_wanted);
        let mut outcome = Ok(());
        for address in Vec::from_iter(unwanted.map(|it| *it.0)) {
            match self.with_rows(|it| it.remove_address(address)) {
                Ok(()) => drop(self.held.remove(&address)),
                Err(error) => outcome = outcome.and(Err(error)),
            }
        }
        self.held.values_mut().for_each(|it| it.is_wanted = false);
        outcome
    }

    /// When the first renewal that the last pass put off is due.
    pub fn take_next_renewal(&mut self) -> Option<Time> {
        self.next_renewal.take()
    }
}
