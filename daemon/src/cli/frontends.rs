//! The frontends of a status, as `status` and `top` list them.

use std::collections::HashSet;
use std::net::SocketAddr;

use evpulse_engine::Protocol;
use evpulse_engine::vip::VipStatus;

use crate::schema::{Status, VipSummary};

pub const HOST_DRAINED: &str =
    "this host is drained, so it hands its VIPs over; `evpulse undrain --host` ends that";

pub const TITLES: [&str; 7] = [
    "FRONTEND",
    "POOL",
    "TENANT",
    "CONNECTIONS",
    "HERE",
    "ANNOUNCED BY",
    "STANDBY",
];

/// The worst comes first.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Tone {
    Bad,
    Warning,
    Good,
    Plain,
    Faint,
}

pub struct Frontend<'a> {
    address: SocketAddr,
    protocol: Protocol,
    pool: &'a str,
    tenant: &'a str,
    refuses: bool,
    vip: Option<&'a VipSummary>,
}

/// Those at announced addresses come first.
pub fn list(status: &Status) -> Vec<Frontend<'_>> {
    let announced = status.vips.iter().flat_map(|vip| {
        vip.frontends.iter().map(move |it| Frontend {
            address: it.address,
            protocol: it.protocol,
            pool: &it.pool,
            tenant: &vip.tenant,
            refuses: it.serving == 0,
            vip: Some(vip),
        })
    });
    let vips: HashSet<_> = (status.vips.iter().map(|it| (&it.tenant, it.address))).collect();
    let others = status.pools.iter().flat_map(|pool| {
        let frontends = pool.frontends.iter();
        let frontends = frontends.filter(|it| !vips.contains(&(&pool.tenant, it.ip())));
        frontends.map(|&address| Frontend {
            address,
            protocol: pool.protocol.unwrap_or(Protocol::Tcp),
            pool: &pool.name,
            tenant: &pool.tenant,
            refuses: pool.refuses_at(address.ip()),
            vip: None,
        })
    });
    announced.chain(others).collect()
}

/// What is missing for clients to reach the announced addresses.
pub fn missing(status: &Status) -> impl Iterator<Item = String> {
    let vips = status.vips.iter();
    vips.flat_map(|vip| (vip.missing.iter()).map(|it| format!("{}: {it}", vip.title())))
}

pub fn name(address: SocketAddr, protocol: Protocol) -> String {
    match protocol {
        Protocol::Tcp => address.to_string(),
        Protocol::Udp => format!("{address}/udp"),
    }
}

impl Frontend<'_> {
    /// One for each of [`TITLES`].
    pub fn cells(&self) -> [(String, Tone); 7] {
        let none = || ("-".to_owned(), Tone::Faint);
        let [here, by, standby] = match self.vip {
            Some(vip) => [
                (vip.status.to_string(), tone(vip.status)),
                announcers(vip),
                standbys(vip).map_or_else(none, |it| (it, Tone::Plain)),
            ],
            None => [none(), ("not by evpulse".into(), Tone::Faint), none()],
        };
        [
            (name(self.address, self.protocol), Tone::Plain),
            (self.pool.to_owned(), Tone::Plain),
            (self.tenant.to_owned(), Tone::Plain),
            match self.refuses {
                true => ("refused".into(), Tone::Bad),
                false => ("served".into(), Tone::Plain),
            },
            here,
            by,
            standby,
        ]
    }
}

fn tone(status: VipStatus) -> Tone {
    match status {
        VipStatus::Announced => Tone::Good,
        VipStatus::Standby => Tone::Plain,
        VipStatus::HandingOver | VipStatus::Waiting | VipStatus::Drained => Tone::Warning,
        VipStatus::NoBackend | VipStatus::NoOutput | VipStatus::Conflict | VipStatus::Failed => {
            Tone::Bad
        }
    }
}

/// A host that is not known by name is given by its VTEP.
fn announcers(vip: &VipSummary) -> (String, Tone) {
    let vteps = vip.other_vteps.iter().map(ToString::to_string);
    match (&vip.announcers[..], vteps.len()) {
        _ if vip.unannounced => ("nobody".into(), Tone::Bad),
        ([], 0) => ("another host".into(), Tone::Plain),
        ([], _) => (Vec::from_iter(vteps).join(","), Tone::Plain),
        (hosts, _) => (hosts.join(","), Tone::Plain),
    }
}

fn standbys(vip: &VipSummary) -> Option<String> {
    let own = (vip.status == VipStatus::Standby).then_some("this host");
    let hosts = Vec::from_iter(
        own.into_iter()
            .chain(vip.standbys.iter().map(String::as_str)),
    );
    (!hosts.is_empty()).then(|| hosts.join(","))
}
