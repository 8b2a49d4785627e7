//! The neighbours and addresses of every interface, of which a view keeps only some.

use std::collections::{BTreeMap, BTreeSet};
use std::net::IpAddr;

use evpulse_engine::Mac;

use crate::error::{Context, Result, opened};
use crate::wire::TableReader;

/// The kernel does not filter a dump by this index.
const ALL_DEVICES: u32 = 0;

pub struct Neighbour {
    pub ip: IpAddr,
    pub mac: Mac,
    /// A routing daemon has installed it.
    pub is_installed: bool,
    /// It has answered this host within about the last half minute.
    pub is_reachable: bool,
}

/// A snapshot of the host's neighbours and of its own addresses.
pub struct AddressTables {
    neighbours: BTreeMap<u32, Vec<Neighbour>>,
    own: BTreeSet<IpAddr>,
}

impl AddressTables {
    /// It blocks, for seconds if another process holds the kernel's routing lock.
    pub fn read() -> Result<Self> {
        let mut tables = opened(TableReader::open())?;
        let mut neighbours = BTreeMap::<_, Vec<_>>::new();
        for entry in (tables.neighbours(ALL_DEVICES)).to(|| "list the neighbours".into())? {
            if let (Some(ip), Some(mac)) = (entry.ip, entry.mac) {
                neighbours.entry(entry.device).or_default().push(Neighbour {
                    ip,
                    mac,
                    is_installed: entry.is_external(),
                    is_reachable: entry.is_reachable(),
                });
            }
        }
        let addresses = tables.addresses().to(|| "list the addresses".into())?;
        let own = addresses.iter().map(|it| it.ip).collect();
        Ok(Self { neighbours, own })
    }

    /// Those with a MAC on the interface that has this index.
    pub fn neighbours(&self, interface: u32) -> &[Neighbour] {
        self.neighbours.get(&interface).map_or(&[], |it| it)
    }

    /// Whether any of this host's interfaces has the address.
    pub fn is_own(&self, ip: IpAddr) -> bool {
        self.own.contains(&ip)
    }
}
