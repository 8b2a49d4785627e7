//! The NICs that the filter is attached to, and their sockets.

use std::collections::{BTreeMap, BTreeSet};
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd};
use std::path::Path;

use aya::maps::{MapData, XskMap};

use super::layout::{MAX_NICS, MAX_QUEUES, NicEntry};
use super::links::{AttachMode, Links};
use super::table::{self, Table};
use crate::error::{Context, Error, Result};
use crate::nic;
use crate::socket::Socket;

/// Any change can wait for the kernel's network lock. Dropping it detaches and unpins the filter.
pub struct Attachments {
    pub(super) program: OwnedFd,
    pub(super) links: Links,
    pub(super) attached: BTreeMap<u32, Attached>,
    pub(super) nics: Table<u32, NicEntry>,
    pub(super) sockets: XskMap<MapData>,
}

/// A NIC's share of the socket map.
pub(super) struct Attached {
    first_socket: u32,
    queues: BTreeSet<u32>,
}

impl Attachments {
    /// Whether `retain` will leave the filter attached.
    pub fn is_pinned(&self) -> bool {
        self.links.are_pinned()
    }

    /// Attaches the filter to `nic`, never in place of someone else's program. It may be repeated.
    /// On a `software` link, such as a veth, unfinished TCP checksums are accepted.
    pub fn attach(&mut self, nic: u32, software: bool, mode: AttachMode) -> Result<()> {
        let known = self.attached.get(&nic).map(|known| known.first_socket);
        let is_free = |&first: &u32| self.attached.values().all(|nic| nic.first_socket != first);
        let (what, limit) = ("NICs", MAX_NICS as usize);
        let first_socket = known
            .or_else(|| (0..MAX_NICS).map(|slot| slot * MAX_QUEUES).find(is_free))
            .ok_or(Error::TooMany { what, limit })?;
        let queues = BTreeSet::new();
        self.attached.entry(nic).or_insert(Attached {
            first_socket,
            queues,
        });
        let software = software.into();
        let entry = NicEntry {
            first_socket,
            software,
        };
        let attached = table::write(&mut self.nics, nic, entry, || nic::label(nic))
            .and_then(|()| self.links.attach(self.program.as_fd(), nic, mode));
        if attached.is_err() {
            self.detach(nic)?;
        }
        attached
    }

    /// Takes the filter off `nic`, if it is there, and forgets the NIC's sockets.
    pub fn detach(&mut self, nic: u32) -> Result<()> {
        self.links.detach(nic)?;
        table::remove(&mut self.nics, &nic)?;
        if let Some(Attached {
            first_socket,
            queues,
        }) = self.attached.remove(&nic)
        {
            for queue in queues {
                let unset = self.sockets.unset(first_socket + queue);
                unset.doing("remove a socket from the filter")?;
            }
        }
        Ok(())
    }

    /// Sends the replies that arrive on a queue to the socket bound to it, until that is closed.
    pub fn register(&mut self, nic: u32, queue: u32, socket: &Socket) -> Result<()> {
        let not_attached = || Error::NotAttached {
            nic: nic::label(nic),
        };
        let attached = self.attached.get_mut(&nic).ok_or_else(not_attached)?;
        if queue >= MAX_QUEUES {
            let (what, limit) = ("receive queues on a NIC", MAX_QUEUES as usize);
            return Err(Error::TooMany { what, limit });
        }
        self.sockets
            .set(attached.first_socket + queue, socket.as_fd().as_raw_fd(), 0)
            .doing("give the filter a socket")?;
        attached.queues.insert(queue);
        Ok(())
    }

    /// Detaches the adopted links of NICs that this filter has not been attached to.
    pub fn release_unused(&mut self) -> Result<()> {
        self.links
            .detach_where(|nic| !self.attached.contains_key(&nic))
    }

    /// Leaves pinned links attached for the next run. Once its sockets close, it passes everything.
    pub fn retain(self) {
        self.links.retain();
    }

    /// Detaches and unpins, as dropping does, but reports a failure.
    pub fn remove(mut self) -> Result<()> {
        self.links.detach_where(|_| true)
    }

    /// Detaches and unpins what an earlier run left in `pin_dir`.
    pub fn cleanup(pin_dir: &Path) -> Result<()> {
        Links::adopt(Some(pin_dir))?.detach_where(|_| true)
    }
}

/// The loaded program.
impl AsFd for Attachments {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.program.as_fd()
    }
}
