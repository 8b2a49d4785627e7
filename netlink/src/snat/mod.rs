//! The addresses and host routes that make a tenant's `snat` address reachable.
//!
//! They bear our protocol number, by which the next run and `cleanup` know them. Each call blocks,
//! for seconds if another process holds the kernel's routing lock.

mod holder;

use std::collections::BTreeSet;
use std::net::IpAddr;
use std::{fmt, io};

use evpulse_engine::{Family, Prefix};
use netlink_packet_core::{NLM_F_CREATE, NLM_F_EXCL};
use netlink_packet_route::AddressFamily;
use netlink_packet_route::RouteNetlinkMessage::{DelAddress, NewAddress};
use netlink_packet_route::address::{
    AddressAttribute, AddressHeaderFlags, AddressMessage, CacheInfo,
};

pub use self::holder::SnatHolder;
pub(crate) use self::holder::{foreign_subnet, neighbour};
use crate::error::{Context, Result, opened};
use crate::host_devices::{HostDevices, RoutingDomain};
use crate::own_route::{OwnRoute, Purpose};
use crate::requests::Requests;
use crate::wire::{Address, PROTOCOL, TableReader, errno};

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
enum Form {
    /// An address of the device, for which the kernel answers ARP and ND.
    Address,
    /// A host route out of the L3VNI's SVI. No neighbour there has the address, so a packet that
    /// conntrack has not translated goes no further.
    Route,
}

/// What the kernel holds for one `snat` address, and a routing daemon redistributes.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct SnatRow {
    pub ip: IpAddr,
    table: u32,
    device: u32,
    form: Form,
}

impl SnatRow {
    /// The row that `ip` needs. Stations ask for an address of their own subnet by ARP or ND.
    pub fn new(ip: IpAddr, domain: &RoutingDomain, devices: &HostDevices) -> Option<Self> {
        let (device, form) = match &domain.l3_svi {
            None => (domain.svi.as_ref()?.index, Form::Address),
            Some(l3_svi) => match domain.svi_around(ip, &devices.0) {
                Some(svi) => (svi, Form::Address),
                None => (l3_svi.index, Form::Route),
            },
        };
        Some(Self {
            ip,
            table: domain.table,
            device,
            form,
        })
    }

    /// Whether both are for one address in one routing table.
    pub fn has_address_of(&self, other: &Self) -> bool {
        (self.ip, self.table) == (other.ip, other.table)
    }

    /// The name of its SVI, if the row is an IPv4 address and the operator has none there. With a
    /// device's last IPv4 address, the kernel removes all its IPv4 routes and neighbours.
    pub fn svi_without_address(self, devices: &HostDevices) -> Option<&str> {
        let is_operators =
            |it: &Address| it.device == self.device && it.ip.is_ipv4() && !it.is_marked;
        let is_alone = (self.form == Form::Address && self.ip.is_ipv4())
            && !devices.0.addresses.iter().any(is_operators);
        let svi = devices.0.devices.get(&self.device).filter(|_| is_alone)?;
        Some(&svi.name)
    }

    /// Whether the row is an address that the host has.
    pub fn is_assigned(self, devices: &HostDevices) -> bool {
        self.form == Form::Address && devices.0.addresses.iter().any(|it| self.is(it))
    }

    fn route(self) -> OwnRoute {
        OwnRoute {
            ip: self.ip,
            table: self.table,
            device: self.device,
            purpose: Purpose::Snat,
        }
    }

    fn address(self) -> AddressMessage {
        host_address(self.device, self.ip)
    }

    fn new_address(self) -> AddressMessage {
        let mut message = self.address();
        (message.attributes).push(AddressAttribute::Protocol(PROTOCOL.into()));
        if self.ip.is_ipv6() {
            // It is usable at once, and deprecated, so that the host chooses it for nothing else.
            message.header.flags = AddressHeaderFlags::Nodad;
            let mut lifetimes = CacheInfo::default();
            lifetimes.ifa_valid = u32::MAX;
            (message.attributes).push(AddressAttribute::CacheInfo(lifetimes));
        }
        message
    }

    fn is(self, address: &Address) -> bool {
        address.is_marked && (address.ip, address.device) == (self.ip, self.device)
    }
}

/// Names the /32 or /128 of `ip` on a device.
pub(crate) fn host_address(device: u32, ip: IpAddr) -> AddressMessage {
    let mut message = AddressMessage::default();
    message.header.family = match Family::of(ip) {
        Family::V4 => AddressFamily::Inet,
        Family::V6 => AddressFamily::Inet6,
    };
    message.header.prefix_len = Prefix::host(ip).length();
    message.header.index = device;
    message.attributes = vec![AddressAttribute::Local(ip), AddressAttribute::Address(ip)];
    message
}

impl Address {
    pub(crate) fn has_in_subnet(&self, ip: IpAddr) -> bool {
        !self.is_marked && Prefix::new(self.ip, self.prefix).contains(ip)
    }
}

impl fmt::Display for SnatRow {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.form {
            Form::Address => write!(f, "the address {}", self.ip),
            Form::Route => self.route().fmt(f),
        }
    }
}

/// Reads and writes the rows. After an error its sockets may hold stale answers: open another.
pub struct SnatRows {
    requests: Requests,
    tables: TableReader,
}

impl SnatRows {
    pub fn open() -> Result<Self> {
        Ok(Self {
            requests: opened(Requests::open())?,
            tables: opened(TableReader::open())?,
        })
    }

    /// Every row that the kernel has. This walks all its routing tables.
    pub fn list(&mut self, devices: &HostDevices) -> Result<Vec<SnatRow>> {
        let routes = (self.tables.own_routes(Purpose::Snat)).to(|| "list the routes".into())?;
        let routes = routes.into_iter().map(|route| SnatRow {
            ip: route.ip,
            table: route.table,
            device: route.device,
            form: Form::Route,
        });
        let marked = devices.0.addresses.iter().filter(|it| it.is_marked);
        let addresses = marked.filter_map(|address| {
            Some(SnatRow {
                ip: address.ip,
                table: devices.0.table(devices.0.devices.get(&address.device)?),
                device: address.device,
                form: Form::Address,
            })
        });
        Ok(routes.chain(addresses).collect())
    }

    /// Writes the row unless the kernel has it, and says whether it did. Look for a holder first.
    pub fn add(&mut self, row: SnatRow, devices: &HostDevices) -> Result<bool> {
        let added = match row.form {
            Form::Address if row.is_assigned(devices) => return Ok(false),
            Form::Address => {
                (self.requests).change(NewAddress(row.new_address()), NLM_F_CREATE | NLM_F_EXCL)
            }
            Form::Route => self.requests.add_own_route(row.route()),
        };
        match added {
            Err(error) if error.kind() == io::ErrorKind::AlreadyExists => Ok(false),
            added => added.map(|()| true).to(|| format!("add {row}")),
        }
    }

    /// It may be gone already, or have become somebody else's, which is then left alone. So is what
    /// it shares with one of `kept`.
    pub fn remove(&mut self, row: SnatRow, kept: &BTreeSet<SnatRow>) -> Result<()> {
        let mut alike = (kept.iter()).filter(|it| (it.ip, it.form) == (row.ip, row.form));
        let removed = match row.form {
            Form::Address if alike.any(|it| it.device == row.device) => Ok(()),
            Form::Address => self.remove_address(row),
            Form::Route if alike.any(|it| it.table == row.table) => {
                self.requests.delete_own_route_but_spare(row.route())
            }
            Form::Route => self.requests.delete_own_route(row.route()),
        };
        removed.to(|| format!("remove {row}"))
    }

    /// The kernel deletes an address whatever its protocol, so that is looked at first.
    fn remove_address(&mut self, row: SnatRow) -> io::Result<()> {
        if !self.tables.addresses()?.iter().any(|it| row.is(it)) {
            return Ok(());
        }
        match self.requests.delete(DelAddress(row.address())) {
            Err(error) if errno(&error) == Some(libc::EADDRNOTAVAIL) => Ok(()),
            result => result,
        }
    }

    /// Tries every row, and gives the first failure.
    pub fn remove_all(&mut self) -> Result<()> {
        let rows = self.list(&HostDevices::read()?)?;
        let remove = |row| self.remove(row, &BTreeSet::new());
        let results: Vec<_> = rows.into_iter().map(remove).collect();
        results.into_iter().collect()
    }
}
