//! evpulse on the balancing hosts, and the ways in which a host fails.

use anyhow::Result;

use super::VipLab;
use crate::daemon::Daemon;

/// Runs the rest of its command line under the hostname `$0`.
const WITH_HOSTNAME: &str = r#"echo "$0" >/proc/sys/kernel/hostname && exec "$@""#;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Fault {
    /// evpulse gets SIGKILL. The host's kernel and FRR go on.
    Kill,
    /// evpulse gets SIGSTOP.
    Freeze,
    /// The spine drops all of the host's traffic, that to etcd too. To the others the host is dead.
    CutOff,
}

impl Fault {
    pub const ALL: [Self; 3] = [Self::Kill, Self::Freeze, Self::CutOff];

    pub fn name(self) -> &'static str {
        match self {
            Self::Kill => "killed",
            Self::Freeze => "frozen",
            Self::CutOff => "cut off",
        }
    }
}

impl VipLab {
    /// Starts evpulse on every balancer with the same config, and waits until each answers.
    pub fn start(&mut self, config: &str) -> Result<()> {
        (self.balancers.clone().into_iter())
            .try_for_each(|host| self.install(host, config)?.start(&[]))
    }

    /// Gives a host a config, and starts nothing yet. The daemon's hostname will be `hv<host>`.
    pub fn install(&mut self, host: u8, config: &str) -> Result<&mut Daemon> {
        let on = self.lab.host(host);
        let mut daemon = Daemon::new(on.netns(), config)?;
        let launcher = ["unshare", "--uts", "sh", "-c", WITH_HOSTNAME, on.name()];
        daemon.set_launcher(launcher.map(String::from).into());
        Ok(self.daemons.entry(host).insert_entry(daemon).into_mut())
    }

    /// # Panics
    /// Unless the host has been given a config.
    pub fn daemon(&self, host: u8) -> &Daemon {
        &self.daemons[&host]
    }

    /// # Panics
    /// Unless the host has been given a config.
    pub fn daemon_mut(&mut self, host: u8) -> &mut Daemon {
        self.daemons.get_mut(&host).expect("the host has a config")
    }

    pub fn inflict(&mut self, host: u8, fault: Fault) -> Result<()> {
        match fault {
            Fault::Kill => self.daemon_mut(host).kill(),
            Fault::Freeze => self.daemon(host).freeze(),
            Fault::CutOff => self.lab.host(host).kill(),
        }
    }

    /// Undoes [`inflict`](Self::inflict). It does not wait for BGP or the fleet.
    pub fn heal(&mut self, host: u8, fault: Fault) -> Result<()> {
        match fault {
            Fault::Kill => self.daemon_mut(host).start(&[]),
            Fault::Freeze => self.daemon(host).resume(),
            Fault::CutOff => self.lab.host(host).revive(),
        }
    }
}
