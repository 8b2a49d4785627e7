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
use crate::socket::{LONG_FRAME, Socket};

/// Any change can wait for the kernel's network lock. Dropping it detaches and unpins the filter.
pub struct Attachments {
    pub(super) program: OwnedFd,
    pub(super) links: Links,
    pub(super) attached: BTreeMap<u32, Attached>,
    pub(super) nics: Table<u32, NicEntry>,
    pub(super) sockets: XskMap<MapData>,
    /// Those of them that take long frames.
    pub(super) long_sockets: XskMap<MapData>,
}

/// A NIC's share of the socket map.
pub(super) struct Attached {
    first_socket: u32,
    queues: BTreeSet<u32>,
    /// Closing a zero-copy socket restarts its queue. These copies keep the sockets open until it
    /// is this NIC's turn, whenever their reader lets go of them.
    zero_copy_sockets: Vec<OwnedFd>,
}

impl Attachments {
    /// Whether `retain` will leave the filter attached.
    pub fn is_pinned(&self) -> bool {
        self.links.are_pinned()
    }

    /// Attaches the filter to `nic`, never in place of someone else's program. It may be repeated.
    /// On a `software` link, such as a veth, unfinished TCP and UDP checksums are accepted.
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
            zero_copy_sockets: Vec::new(),
        });
        let software = software.into();
        let entry = NicEntry {
            first_socket,
            software,
            transmits: 0,
        };
        let attached = table::write(&mut self.nics, nic, entry, || nic::label(nic))
            .and_then(|()| self.links.attach(self.program.as_fd(), nic, mode));
        if attached.is_err() {
            self.detach(nic)?;
        }
        attached
    }

    /// Lets the filter send RSTs from `nic` by `XDP_TX`, until it is next attached.
    pub fn allow_transmit(&mut self, nic: u32) -> Result<()> {
        let label = || nic::label(nic);
        let entry = self.nics.get(&nic, 0);
        let mut entry = entry.map_err(|_| Error::NotAttached { nic: label() })?;
        entry.transmits = 1;
        table::write(&mut self.nics, nic, entry, label)
    }

    /// Takes the filter off `nic`, if it is there, and forgets the NIC's sockets.
    pub fn detach(&mut self, nic: u32) -> Result<()> {
        self.links.detach(nic)?;
        self.close_zero_copy_sockets(nic);
        table::remove(&mut self.nics, &nic)?;
        if let Some(Attached {
            first_socket,
            queues,
            ..
        }) = self.attached.remove(&nic)
        {
            for queue in queues {
                for sockets in [&mut self.sockets, &mut self.long_sockets] {
                    let unset = sockets.unset(first_socket + queue);
                    unset.doing("remove a socket from the filter")?;
                }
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
        let (place, fd) = (attached.first_socket + queue, socket.as_fd().as_raw_fd());
        let action = "give the filter a socket";
        if socket.frame_len() == LONG_FRAME {
            self.long_sockets.set(place, fd, 0).doing(action)?;
        }
        self.sockets.set(place, fd, 0).doing(action)?;
        attached.queues.insert(queue);
        if socket.is_zero_copy() {
            let copy = socket.as_fd().try_clone_to_owned();
            (attached.zero_copy_sockets).push(copy.doing("keep a socket open")?);
        }
        Ok(())
    }

    /// Closes the NIC's zero-copy sockets, if their reader has let go of them too.
    pub fn close_zero_copy_sockets(&mut self, nic: u32) {
        if let Some(attached) = self.attached.get_mut(&nic) {
            self.links.asked_driver |= !attached.zero_copy_sockets.is_empty();
            attached.zero_copy_sockets.clear();
        }
    }

    /// Whether a driver was asked for a change since the last call, so that its NIC may restart.
    pub fn take_asked_driver(&mut self) -> bool {
        std::mem::take(&mut self.links.asked_driver)
    }

    /// The NICs that have this filter, or an earlier run's.
    pub fn nics(&self) -> Vec<u32> {
        self.links.nics()
    }

    /// The NICs that have zero-copy sockets.
    pub fn zero_copy_nics(&self) -> Vec<u32> {
        let attached = self.attached.iter();
        let attached = attached.filter(|(_, it)| !it.zero_copy_sockets.is_empty());
        attached.map(|(&nic, _)| nic).collect()
    }

    /// Fails if `nic` runs someone else's program.
    pub fn check_vacant(&self, nic: u32) -> Result<()> {
        self.links.check_vacant(nic)
    }

    /// Leaves pinned links attached for the next run. Once its sockets close, it passes everything.
    pub fn retain(self) {
        self.links.retain();
    }
}

/// The links that an earlier run left pinned, for when no filter is loaded. Dropping it leaves
/// them attached.
pub struct PinnedLinks(Option<Links>);

impl PinnedLinks {
    pub fn open(pin_dir: Option<&Path>) -> Result<Self> {
        Ok(Self(Some(Links::adopt(pin_dir)?)))
    }

    pub fn nics(&self) -> Vec<u32> {
        self.0.iter().flat_map(Links::nics).collect()
    }

    /// Detaches and unpins one, and says whether its driver was asked for that.
    pub fn detach(&mut self, nic: u32) -> Result<bool> {
        self.0.as_mut().map_or(Ok(false), |links| {
            links.detach(nic)?;
            Ok(std::mem::take(&mut links.asked_driver))
        })
    }
}

impl Drop for PinnedLinks {
    fn drop(&mut self) {
        self.0.take().into_iter().for_each(Links::retain);
    }
}

/// The loaded program.
impl AsFd for Attachments {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.program.as_fd()
    }
}
