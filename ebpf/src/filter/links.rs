//! The links that attach the filter to NICs.

use std::collections::BTreeMap;
use std::io;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::path::Path;

use super::pins::Pins;
use super::syscall;
use crate::error::{Context, Error, Result};
use crate::nic;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum AttachMode {
    /// In the driver.
    Native,
    /// In the kernel's stack: works on any NIC, and slows all its traffic.
    Generic,
}

impl AttachMode {
    pub(super) const fn name(self) -> &'static str {
        match self {
            Self::Native => "native",
            Self::Generic => "generic",
        }
    }

    /// `XDP_FLAGS_DRV_MODE` or `XDP_FLAGS_SKB_MODE`.
    const fn flag(self) -> u32 {
        match self {
            Self::Native => 4,
            Self::Generic => 2,
        }
    }
}

struct Link {
    fd: OwnedFd,
    mode: AttachMode,
}

impl Link {
    /// False once its NIC has gone, even if another has taken the index.
    fn is_on(&self, nic: u32) -> io::Result<bool> {
        Ok(nic::xdp_program(nic)? == Some(syscall::link_program(self.fd.as_fd())?))
    }
}

/// Our links and those adopted from pins, by NIC. Dropping this detaches them.
pub struct Links {
    links: BTreeMap<u32, Link>,
    pins: Option<Pins>,
}

impl Links {
    pub fn adopt(pin_dir: Option<&Path>) -> Result<Self> {
        let pins = pin_dir.map(Pins::open).transpose()?.flatten();
        let pinned = pins.as_ref().map(Pins::links).transpose();
        let links = pinned
            .doing("adopt the pinned XDP links")?
            .into_iter()
            .flatten()
            .map(|(nic, mode, fd)| (nic, Link { fd, mode }))
            .collect();
        Ok(Self { links, pins })
    }

    pub fn are_pinned(&self) -> bool {
        self.pins.is_some()
    }

    /// Runs `program` on `nic`. A link that is already there swaps programs atomically.
    pub fn attach(&mut self, program: BorrowedFd<'_>, nic: u32, mode: AttachMode) -> Result<()> {
        let action = &format!("attach the XDP filter to {}", nic::label(nic));
        if let Some(link) = self.links.get(&nic)
            && link.mode == mode
            && link.is_on(nic).doing(action)?
        {
            return syscall::link_update(link.fd.as_fd(), program).doing(action);
        }
        self.detach(nic)?;
        let fd = syscall::link_create(program, nic, mode.flag())
            .map_err(|error| explain_refusal(nic, action, &error))?;
        if let Some(pins) = &self.pins {
            pins.add(nic, mode, fd.as_fd()).doing("pin the XDP link")?;
        }
        self.links.insert(nic, Link { fd, mode });
        Ok(())
    }

    pub fn detach(&mut self, nic: u32) -> Result<()> {
        let Some(link) = self.links.get(&nic) else {
            return Ok(());
        };
        // Merely unpinning and closing it would detach it too, but some time later.
        syscall::link_detach(link.fd.as_fd())
            .doing(&format!("detach the XDP filter from {}", nic::label(nic)))?;
        if let Some(pins) = &self.pins {
            pins.remove(nic, link.mode).doing("unpin the XDP link")?;
        }
        self.links.remove(&nic);
        Ok(())
    }

    /// Tries every one of the chosen NICs, and reports the first failure.
    pub fn detach_where(&mut self, chosen: impl Fn(u32) -> bool) -> Result<()> {
        let nics: Vec<u32> = self
            .links
            .keys()
            .copied()
            .filter(|&nic| chosen(nic))
            .collect();
        let results: Vec<_> = nics.into_iter().map(|nic| self.detach(nic)).collect();
        results.into_iter().collect()
    }

    /// Lets go of the links, which leaves the pinned ones attached.
    pub fn retain(mut self) {
        if self.are_pinned() {
            self.links.clear();
        }
    }
}

impl Drop for Links {
    fn drop(&mut self) {
        let _ = self.detach_where(|_| true);
    }
}

fn explain_refusal(nic: u32, action: &str, error: &io::Error) -> Error {
    match (error.raw_os_error(), nic::xdp_program(nic)) {
        (Some(libc::EBUSY | libc::EEXIST), Ok(Some(id))) => Error::Occupied {
            nic: nic::label(nic),
            name: nic::survey::program_name(id).unwrap_or_else(|| "of unknown name".to_owned()),
            id,
        },
        (Some(libc::EOPNOTSUPP), _) => Error::Unsupported {
            nic: nic::label(nic),
        },
        // The kernel answers EINVAL for a NIC that does not exist.
        (_, Err(lookup)) => Error::system(action, &lookup),
        _ => Error::system(action, error),
    }
}
