//! The `Load_Balancer` rows, which tell the VIPs that a backend is behind.

use std::collections::BTreeMap;
use std::net::{Ipv4Addr, SocketAddr};
use std::sync::Arc;

use anyhow::Result;
use serde_json::value::RawValue;

use super::json::{Map, change_map, members, text};
use super::row::{Protocol, Row, Service, name_bytes, row_bytes};

pub type BalancerName = Arc<str>;

#[derive(Default)]
pub struct Balancer {
    name: BalancerName,
    protocol: Protocol,
    vips: Map,
}

impl Balancer {
    pub fn change(&mut self, columns: &RawValue) -> Result<()> {
        members(columns, |column, new| {
            match column {
                "name" => self.name = text(new)?.into(),
                "protocol" => self.protocol = Protocol::parse(&text(new)?),
                "vips" => change_map(&mut self.vips, new)?,
                _ => {}
            }
            Ok(())
        })
    }

    pub fn bytes(&self, uuid: &str) -> usize {
        row_bytes(uuid, &self.vips) + name_bytes(&self.name)
    }

    /// Each backend with its VIP. Those without ports, and templates, can have no check.
    pub fn listings(&self) -> impl Iterator<Item = Listing> {
        let vips = self.vips.iter();
        let vips = vips.filter_map(|(vip, backends)| Some((vip.trim().parse().ok()?, backends)));
        vips.flat_map(move |(vip, backends)| {
            let backends = backends.split(',').filter_map(|it| it.trim().parse().ok());
            backends.map(move |backend| Listing {
                service: (self.protocol, backend),
                vip,
                balancer: self.name.clone(),
            })
        })
    }
}

/// A backend behind a VIP of a load balancer.
#[derive(Clone, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct Listing {
    pub service: Service,
    pub vip: SocketAddr,
    pub balancer: BalancerName,
}

/// A VIP of one load balancer.
#[derive(Clone, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct Vip {
    protocol: Protocol,
    pub address: SocketAddr,
    balancer: BalancerName,
}

impl Listing {
    pub fn to_vip(&self) -> Vip {
        Vip {
            protocol: self.service.0,
            address: self.vip,
            balancer: self.balancer.clone(),
        }
    }
}

/// What all load balancers list, and how often.
#[derive(Default)]
pub struct Listings(BTreeMap<Listing, u32>);

impl Listings {
    /// True if the backend was not yet behind that VIP.
    pub fn add(&mut self, listing: Listing) -> bool {
        let next = self.starting_at(listing.service, listing.vip).next();
        let is_new = next.is_none_or(|it| it.vip != listing.vip);
        *self.0.entry(listing).or_default() += 1;
        is_new
    }

    pub fn remove(&mut self, listing: &Listing) {
        match self.0.get_mut(listing) {
            Some(count @ 2..) => *count -= 1,
            _ => drop(self.0.remove(listing)),
        }
    }

    /// In the order of their VIPs.
    fn of_service(&self, service: Service) -> impl Iterator<Item = &Listing> {
        self.starting_at(service, (Ipv4Addr::UNSPECIFIED, 0).into())
    }

    fn starting_at(&self, service: Service, vip: SocketAddr) -> impl Iterator<Item = &Listing> {
        let first = Listing {
            service,
            vip,
            balancer: BalancerName::default(),
        };
        let listings = self.0.range(first..).map(|(listing, _)| listing);
        listings.take_while(move |it| it.service == service)
    }

    /// The one load balancer that a row is for, if the row says so.
    ///
    /// The database does not link a row to a VIP, so as a rule a row is for every VIP that lists its
    /// address. One that has an option of ours can narrow that, by having the load balancer's name
    /// in its logical port.
    pub fn owner(&self, row: &Row, service: Service) -> Option<&BalancerName> {
        let names = row
            .has_option_of_ours()
            .then(|| self.of_service(service).map(|it| &it.balancer))?;
        let named = names.filter(|name| has_word(&row.logical_port, name));
        named.max_by_key(|name| name.len())
    }

    /// The listings that a row is for, in the order of their VIPs.
    pub fn of_row(&self, row: &Row, service: Service) -> impl Iterator<Item = &Listing> + use<'_> {
        let (owner, listings) = (self.owner(row, service), self.of_service(service));
        listings.filter(move |it| owner.is_none_or(|name| *name == it.balancer))
    }

    pub fn all(&self) -> impl Iterator<Item = &Listing> {
        self.0.keys()
    }

    pub fn has(&self, listing: &Listing) -> bool {
        self.0.contains_key(listing)
    }

    #[cfg(test)]
    pub fn counts(&self) -> Vec<u32> {
        self.0.values().copied().collect()
    }
}

/// Whether `text` has `word`, with no letter or digit next to it.
fn has_word(text: &str, word: &str) -> bool {
    let stands_apart = |(at, _): (usize, &str)| {
        !text[..at].ends_with(char::is_alphanumeric)
            && !text[at + word.len()..].starts_with(char::is_alphanumeric)
    };
    !word.is_empty() && text.match_indices(word).any(stands_apart)
}
