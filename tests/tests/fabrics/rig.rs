//! What these scenarios share: a daemon that checks in both `send` modes at once, and a way to tell
//! that nothing has disturbed it.

use std::net::SocketAddr;

use anyhow::{Context, Result, ensure};
use evpulse_lab::{
    Backend, Daemon, Family, Host, Lab, LabBuilder, Status, VNI, WAIT_TIMEOUT, pool_config,
    tenant_config, wait_for,
};
use evpulse_tests::DaemonExt;
use serde_json::Value;

/// The tenant whose probes go straight onto the NIC. [`VNI`]'s leave the monitor port.
pub const DIRECT_VNI: u32 = 10200;
pub const NATIVE: &str = "xdp-native";
pub const PORT: &str = "port";

/// More checks in a row than it takes to bring a backend down.
const STABLE_CHECKS: u64 = 8;

/// A lab in which `hv1` checks a backend on `hv2` in each of two tenants, in both families.
pub struct Rig {
    pub daemon: Daemon,
    pub backends: [Backend; 2],
    pub lab: Lab,
}

impl Rig {
    /// Builds the lab, and does not start the daemon.
    pub fn new(builder: LabBuilder) -> Result<Self> {
        let lab = builder.build()?;
        lab.add_tenant(DIRECT_VNI)?;
        let add = |vni| lab.backend(2, 12).tenant(vni).start();
        let backends = [add(VNI)?, add(DIRECT_VNI)?];
        let daemon = Daemon::new(lab.host(1).netns(), "")?;
        let rig = Self {
            daemon,
            backends,
            lab,
        };
        rig.daemon.write_config(&rig.config("auto"))?;
        Ok(rig)
    }

    /// Also starts the daemon, and sees it work by native XDP.
    pub fn running(builder: LabBuilder) -> Result<Self> {
        let mut rig = Self::new(builder)?;
        rig.daemon.start(&[])?;
        rig.settle(NATIVE)?;
        Ok(rig)
    }

    pub fn host(&self) -> &Host {
        self.lab.host(1)
    }

    pub fn config(&self, xdp_mode: &str) -> String {
        let [by_port, direct] = &self.backends;
        format!("[dataplane]\nxdp_mode = \"{xdp_mode}\"\n")
            + &tenant("port", VNI, "", &addresses(by_port))
            + &tenant("direct", DIRECT_VNI, "", &addresses(direct))
    }

    /// Waits until all backends are up and replies are taken at `receive`, and sees that last.
    pub fn settle(&self, receive: &str) -> Result<Status> {
        let status = wait_up(&self.daemon, receive)?;
        self.stays_up(&status, receive)?;
        Ok(status)
    }

    /// Waits until the status says that RSTs are sent `by` this on every NIC, and sees them arrive:
    /// a backend whose RST is lost repeats its SYN-ACK, which is then rejected as late.
    pub fn wait_resets(&self, by: &str) -> Result<()> {
        wait_for(&format!("RSTs by {by}"), 2 * WAIT_TIMEOUT, || {
            let read = || {
                let [late, by_filter] = ["/rejected/late", "/replies/reset_in_xdp"];
                anyhow::Ok((self.daemon.count(late)?, self.daemon.count(by_filter)?))
            };
            let (late, by_filter) = read()?;
            stays_up(&self.daemon, &self.daemon.status()?, NATIVE)?;
            let (status, after) = (self.daemon.status_json()?, read()?);
            let nics = status["nics"].as_array().context("no NICs")?;
            ensure!(nics.iter().all(|nic| nic["reset"] == by), "{nics:?}");
            ensure!(after.0 == late, "SYN-ACKs are repeated");
            ensure!((after.1 > by_filter) == (by == "xdp-tx"), "{after:?}");
            Ok(())
        })
    }

    /// As [`stays_up`]. With a filter, the direct tenant's probes must also pass its port by.
    pub fn stays_up(&self, since: &Status, receive: &str) -> Result<()> {
        let from_port = || {
            let counter = format!("cat /sys/class/net/evp{DIRECT_VNI}/statistics/rx_packets");
            anyhow::Ok(self.host().netns().run(&counter)?.trim().parse::<u64>()?)
        };
        let before = from_port()?;
        stays_up(&self.daemon, since, receive)?;
        let sent = from_port()? - before;
        ensure!(
            receive == PORT || sent < STABLE_CHECKS,
            "{sent} frames of the direct tenant left its monitor port"
        );
        Ok(())
    }
}

pub fn addresses(backend: &Backend) -> [SocketAddr; 2] {
    Family::BOTH.map(|family| backend.address(family, 80))
}

/// A tenant with further `keys`, and its pool. Both are named after the `send` mode.
pub fn tenant(send: &str, vni: u32, keys: &str, backends: &[SocketAddr]) -> String {
    tenant_config(send, vni)
        + &format!("send = \"{send}\"\n{keys}\n")
        + &pool_config(send, send, backends)
        + "check = { interval = \"250ms\" }\n\n"
}

/// Waits until all backends are up, and every tenant's replies are taken at `receive`.
pub fn wait_up(daemon: &Daemon, receive: &str) -> Result<Status> {
    daemon.wait_status(&format!("all to be up by {receive}"), |status| {
        let mut tenants = status.tenants.iter();
        Ok(
            tenants.all(|tenant| tenant.receive.as_deref() == Some(receive))
                && status.backends().all(|backend| backend.state == "up"),
        )
    })
}

/// Waits for several more checks of every backend. None may have changed state `since`, and all
/// of the new replies must have been taken at `receive`.
pub fn stays_up(daemon: &Daemon, since: &Status, receive: &str) -> Result<()> {
    // The counters may trail a change of the receive path by a check.
    wait_checks(daemon, 1)?;
    let before = daemon.status_json()?["replies"].clone();
    let end = wait_checks(daemon, STABLE_CHECKS)?;
    for (now, then) in end.backends().zip(since.backends()) {
        ensure!(
            now.state == "up" && now.transitions == then.transitions,
            "{then:?} has become {now:?}"
        );
    }
    let after = daemon.status_json()?["replies"].clone();
    let (used, unused) = if receive == PORT {
        ("port", "xdp")
    } else {
        ("xdp", "port")
    };
    ensure!(
        after[used] != before[used] && after[unused] == before[unused],
        "replies were not all taken at {receive}: {before} became {after}"
    );
    Ok(())
}

fn wait_checks(daemon: &Daemon, count: u64) -> Result<Status> {
    let start = daemon.status()?;
    daemon.wait_status(&format!("{count} more checks of each backend"), |status| {
        let mut pairs = status.backends().zip(start.backends());
        Ok(pairs.all(|(now, then)| now.checks >= then.checks + count))
    })
}

/// Waits until the status has an entry for a NIC that satisfies `condition`, and returns it.
pub fn wait_nic(daemon: &Daemon, name: &str, condition: impl Fn(&Value) -> bool) -> Result<Value> {
    wait_for(&format!("the status of {name}"), WAIT_TIMEOUT, || {
        // A request costs an emulated machine far less than a process.
        let status: Value = serde_json::from_str(&daemon.get("/v1/status", WAIT_TIMEOUT)?)?;
        let nics = &status["nics"];
        let mut all = nics.as_array().into_iter().flatten();
        let nic = all.find(|nic| nic["name"] == name && condition(nic));
        nic.cloned().with_context(|| format!("the NICs are {nics}"))
    })
}
