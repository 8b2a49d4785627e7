//! The links that attach the filter to NICs.

use std::collections::BTreeMap;
use std::io;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::path::Path;

use super::pins::Pins;
use super::syscall;
use crate::error::{Context, Error, Result};
use crate::{NicSurvey, nic};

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
    /// A driver has been asked to take or give up a program since this was last cleared.
    pub(super) asked_driver: bool,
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
        Ok(Self {
            links,
            pins,
            asked_driver: false,
        })
    }

    pub fn nics(&self) -> Vec<u32> {
        self.links.keys().copied().collect()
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
        let was_occupied = nic::xdp_program(nic).is_ok_and(|it| it.is_some());
        let created = syscall::link_create(program, nic, mode.flag());
        let created = created.map_err(|error| match NicSurvey::of(nic) {
            Ok(survey) => explain_refusal(nic, survey, was_occupied, mode, action, &error),
            // The kernel answers EINVAL for a NIC that does not exist.
            Err(lookup) => Error::system(action, &lookup),
        });
        self.asked_driver |=
            mode == AttachMode::Native && !created.as_ref().is_err_and(Error::is_taken);
        let fd = created?;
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
        self.asked_driver |= link.mode == AttachMode::Native;
        // Merely unpinning and closing it would detach it too, but some time later.
        syscall::link_detach(link.fd.as_fd())
            .doing(&format!("detach the XDP filter from {}", nic::label(nic)))?;
        if let Some(pins) = &self.pins {
            pins.remove(nic, link.mode).doing("unpin the XDP link")?;
        }
        self.links.remove(&nic);
        Ok(())
    }

    /// Fails if `nic` runs a program that is not ours.
    pub fn check_vacant(&self, nic: u32) -> Result<()> {
        let action = "look for another XDP program";
        match (nic::xdp_program(nic).doing(action)?, self.links.get(&nic)) {
            (Some(_), Some(link)) if link.is_on(nic).doing(action)? => Ok(()),
            (Some(id), _) => Err(occupied(nic, id)),
            (None, _) => Ok(()),
        }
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
        for nic in self.nics() {
            let _ = self.detach(nic);
        }
    }
}

fn occupied(nic: u32, id: u32) -> Error {
    Error::Occupied {
        nic: nic::label(nic),
        name: nic::survey::program_name(id).unwrap_or_else(|| "of unknown name".to_owned()),
        id,
    }
}

/// `survey` is from after the attempt, and `was_occupied` from before it.
fn explain_refusal(
    nic: u32,
    survey: NicSurvey,
    was_occupied: bool,
    mode: AttachMode,
    action: &str,
    error: &io::Error,
) -> Error {
    match (error.raw_os_error(), &survey.program) {
        (Some(libc::EBUSY | libc::EEXIST), &Some((id, _))) => occupied(nic, id),
        // The other program has just left. If there was none, this is the driver's own answer.
        (Some(libc::EBUSY), None) if was_occupied => Error::WasOccupied { nic: survey.name },
        // The kernel's own answer, when a bond and its member would both have a program.
        (Some(libc::EEXIST), None) => Error::OccupiedAbove { nic: survey.name },
        (Some(libc::EPERM | libc::EACCES), _) => Error::system(action, error),
        _ if mode == AttachMode::Generic => Error::system(action, error),
        (errno, _) => match survey.explain_attach_refusal(errno) {
            Some(obstacle) => Error::refused(action, survey.driver, error, obstacle),
            None => Error::Unsupported { nic: survey.name },
        },
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::NicSettings;

    fn refusal(errno: i32, was_occupied: bool) -> Error {
        let survey = NicSurvey {
            name: "eth0".into(),
            driver: Some("ice".into()),
            queues: 1,
            settings: NicSettings::default(),
            program: None,
            features: None,
        };
        let error = io::Error::from_raw_os_error(errno);
        explain_refusal(
            2,
            survey,
            was_occupied,
            AttachMode::Native,
            "attach",
            &error,
        )
    }

    #[test]
    fn a_busy_driver_is_not_taken_for_another_program() {
        assert!(refusal(libc::EBUSY, true).is_taken());
        let error = refusal(libc::EBUSY, false);
        assert!(
            !error.is_taken() && error.to_string().contains("reset"),
            "{error}"
        );
    }

    #[test]
    fn a_refusal_may_pass_unless_it_is_of_the_settings() {
        let errnos = [libc::EBUSY, libc::ENOMEM, libc::EINVAL, libc::EOPNOTSUPP];
        let may_pass = errnos.map(|it| refusal(it, false).may_pass());
        assert_eq!(may_pass, [true, true, false, false]);
    }
}
