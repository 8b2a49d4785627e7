//! The devices and addresses by which this host announces a VIP.
//!
//! Each call blocks, for seconds if another process holds the kernel's routing lock.

mod address;
mod bridged;
mod device;
mod holder;
mod listeners;

pub use self::address::{VipAddress, VipPlace};
pub use self::bridged::{HOLDER_MAC_PREFIX, Listing, MacPlace, Segment, Sight};
pub use self::device::{BRIDGE_PORT_PREFIX, VipDevice, VipDevices};
pub use self::holder::VipSighting;
pub use self::listeners::Listeners;
use crate::error::{Result, opened};
use crate::host_devices::HostDevices;
use crate::owner::Owner;
use crate::requests::Requests;
use crate::wire::TableReader;

/// Reads and writes one daemon's rows. After an error its sockets may hold stale answers: open another.
pub struct VipRows {
    owner: Owner,
    requests: Requests,
    tables: TableReader,
}

impl VipRows {
    /// `owner` is the daemon's name, as on its monitor ports.
    pub fn open(owner: &str) -> Result<Self> {
        Ok(Self {
            owner: Owner::new(owner),
            requests: opened(Requests::open())?,
            tables: opened(TableReader::open())?,
        })
    }

    /// Removes every address and device of this daemon's. It tries all, and gives the first failure.
    pub fn remove_all(&mut self, devices: &HostDevices) -> Result<()> {
        let mut results = Vec::new();
        for address in self.addresses(devices) {
            results.push(self.remove_address(address));
        }
        let pairs = VipDevices::new(devices);
        for vni in self.owned(&pairs) {
            results.push(self.remove_device(vni, &pairs));
        }
        results.into_iter().collect()
    }
}
