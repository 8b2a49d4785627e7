//! evpulse on the kernel's real drivers, over NICs that QEMU emulates.
//!
//! The numbers of the NICs are their places in the list of `drivers` in `scripts/matrix`.

use std::collections::BTreeSet;
use std::fs;
use std::sync::mpsc::{self, RecvTimeoutError};
use std::time::Duration;

use anyhow::{Result, ensure};
use evpulse_lab::{
    Bpffs, Lab, LabBuilder, Netns, Process, WAIT_TIMEOUT, holds_for, wait_for, wait_until,
};

use crate::rig::{NATIVE, PORT, Rig, addresses, wait_nic};

const UPLINKS: [&str; 2] = ["eth0", "eth1"];

fn on_nics(numbers: &[u8]) -> LabBuilder {
    Lab::builder().simulate_bgp(true).vm_nics(numbers)
}

/// A rig whose daemon has not started, and whose uplinks carry traffic.
fn ready(builder: LabBuilder) -> Result<Rig> {
    let rig = Rig::new(builder)?;
    let links = Links::of(rig.host().netns())?;
    for link in rig.host().uplinks() {
        wait_until("a link", WAIT_TIMEOUT, || links.is_up(&link.name))?;
    }
    Ok(rig)
}

fn zero_copy(rig: &Rig) -> String {
    let section = "[dataplane]\n";
    (rig.config("auto")).replacen(section, &format!("{section}zero_copy = true\n"), 1)
}

fn doctor(rig: &Rig) -> Result<String> {
    let config = rig.daemon.config_path();
    (rig.daemon).cli(&["doctor", "--config", &config.to_string_lossy()])
}

fn says(text: &str, words: &[&str]) -> Result<()> {
    let has_all = words.iter().all(|it| text.contains(it));
    ensure!(has_all, "{words:?} are not all in:\n{text}");
    Ok(())
}

/// The status, the log and the doctor must each have all the `words`.
fn is_explained(rig: &Rig, words: &[&str]) -> Result<()> {
    let nic = wait_nic(&rig.daemon, "eth0", |nic| nic["problem"].is_string())?;
    says(nic["problem"].as_str().unwrap_or_default(), words)?;
    says(&rig.daemon.log(), words)?;
    says(&doctor(rig)?, words)
}

/// In both `send` modes and both families: backends come up, go down and return.
fn main_job(rig: &Rig, receive: &str) -> Result<()> {
    rig.settle(receive)?;
    for (backend, pool) in rig.backends.iter().zip(["port", "direct"]) {
        let wait_for_both = |state: &str, reason: &str| {
            rig.daemon
                .wait_status(&format!("{pool} alone to be {state}"), |status| {
                    Ok(status.pools.iter().all(|it| {
                        let expected = if it.name == pool {
                            (state, reason)
                        } else {
                            ("up", "ok")
                        };
                        (it.backends.iter()).all(|it| (&*it.state, &*it.reason) == expected)
                    }))
                })
        };
        addresses(backend)
            .into_iter()
            .try_for_each(|it| backend.stop(it))?;
        wait_for_both("down", "refused")?;
        addresses(backend)
            .into_iter()
            .try_for_each(|it| backend.listen(it))?;
        wait_for_both("up", "ok")?;
    }
    match receive {
        NATIVE if sockets(rig)?.contains("zc:1") => rig.wait_resets("af-xdp"),
        NATIVE => rig.wait_resets("xdp-tx"),
        _ => Ok(()),
    }
}

/// What the kernel says of the AF_XDP sockets on the host.
fn sockets(rig: &Rig) -> Result<String> {
    rig.host().netns().run("ss --xdp --all --extended")
}

/// A host's links as sysfs shows them, which is at once and without starting a process.
struct Links(Process);

impl Links {
    fn of(host: &Netns) -> Result<Self> {
        let holder = host.spawn("sysfs", host.command("sleep").arg("infinity"))?;
        let links = Self(holder);
        wait_for("the host's sysfs", WAIT_TIMEOUT, || {
            links.read("eth0", "mtu")
        })?;
        Ok(links)
    }

    fn read(&self, link: &str, file: &str) -> Result<u32> {
        let path = format!("/proc/{}/root/sys/class/net/{link}/{file}", self.0.pid());
        Ok(fs::read_to_string(path)?.trim().parse()?)
    }

    /// It has carrier, and LACP is distributing on it if it is in a bond.
    fn is_up(&self, link: &str) -> Result<bool> {
        let lacp = self.read(link, "bonding_slave/ad_actor_oper_port_state");
        Ok(self.read(link, "carrier")? == 1 && lacp.ok().is_none_or(|state| state & 0x20 != 0))
    }

    fn drops(&self, link: &str) -> Result<u32> {
        self.read(link, "carrier_down_count")
    }

    /// How often `change` takes the link down from being up. igb can count two drops for one restart,
    /// when its watchdog sets the carrier between the close and the open. A read of the carrier waits
    /// for the restart to end, so only the counts at which the link is seen up are told apart.
    fn outages(&self, link: &str, change: impl FnOnce() -> Result<()>) -> Result<usize> {
        let mut counts = BTreeSet::from([self.drops(link)?]);
        let sample = || {
            let count = self.drops(link)?;
            if self.is_up(link)? && self.drops(link)? == count {
                counts.insert(count);
            }
            Ok(())
        };
        while_sampling(sample, change)?;
        counts.insert(self.drops(link)?);
        Ok(counts.len() - 1)
    }

    /// Runs `change`, which must drop each uplink, and never both together.
    fn drop_in_turn(&self, change: impl FnOnce() -> Result<()>) -> Result<()> {
        let before = UPLINKS.map(|it| self.drops(it));
        let are_up = || anyhow::Ok([self.is_up(UPLINKS[0])?, self.is_up(UPLINKS[1])?]);
        let one_is_up = || {
            ensure!(are_up()? != [false; 2], "both uplinks were down");
            Ok(())
        };
        while_sampling(one_is_up, || {
            change()?;
            wait_until("both uplinks", WAIT_TIMEOUT, || Ok(are_up()? == [true; 2]))
        })?;
        for (link, before) in UPLINKS.into_iter().zip(before) {
            ensure!(self.drops(link)? > before?, "{link} never dropped");
        }
        Ok(())
    }
}

/// Runs `change` while another thread calls `sample` every 20 ms.
fn while_sampling(
    mut sample: impl FnMut() -> Result<()> + Send,
    change: impl FnOnce() -> Result<()>,
) -> Result<()> {
    std::thread::scope(|scope| {
        let (running, ended) = mpsc::channel::<()>();
        let sampler = scope.spawn(move || {
            while ended.recv_timeout(Duration::from_millis(20)) == Err(RecvTimeoutError::Timeout) {
                sample()?;
            }
            Ok(())
        });
        let changed = change();
        drop(running);
        let sampled: Result<()> = sampler.join().expect("the sampler does not panic");
        sampled.and(changed)
    })
}

fn wait_both_attached(rig: &Rig) -> Result<()> {
    for link in UPLINKS {
        wait_nic(&rig.daemon, link, |nic| nic["receive"] == NATIVE)?;
    }
    Ok(())
}

fn has_filter(rig: &Rig) -> Result<bool> {
    Ok(rig.host().netns().ip("link show")?.contains("prog/xdp"))
}

#[test]
#[ignore = "needs emulated NICs; `make matrix` runs it"]
fn a_host_with_two_igb_uplinks_keeps_one_up_through_a_start_and_a_stop() -> Result<()> {
    let mut rig = ready(on_nics(&[1, 2]))?;
    let links = Links::of(rig.host().netns())?;
    says(&doctor(&rig)?, &["eth1 (igb)", "one uplink at a time"])?;
    links.drop_in_turn(|| {
        rig.daemon.start(&[])?;
        wait_both_attached(&rig)?;
        rig.settle(NATIVE).map(drop)
    })?;
    // Checks ran while the second link was down, and the spine went on sending replies to it.
    let log = rig.daemon.log();
    ensure!(!log.contains("timeout"), "{log}");
    links.drop_in_turn(|| rig.daemon.stop())?;
    ensure!(!has_filter(&rig)?);
    Ok(())
}

#[test]
#[ignore = "needs emulated NICs; `make matrix` runs it"]
fn a_bond_of_two_igb_keeps_a_member_through_a_start_a_restart_and_a_cleanup() -> Result<()> {
    let mut rig = ready(on_nics(&[3, 4]).bond(true))?;
    let host = rig.host().netns().clone();
    let (links, bpffs) = (Links::of(&host)?, Bpffs::mount(&host)?);
    rig.daemon.set_launcher(bpffs.launcher());
    links.drop_in_turn(|| {
        rig.daemon.start(&["--retain"])?;
        wait_both_attached(&rig)?;
        rig.settle(NATIVE).map(drop)
    })?;

    let drops = || anyhow::Ok([links.drops(UPLINKS[0])?, links.drops(UPLINKS[1])?]);
    let before = drops()?;
    rig.daemon.stop()?;
    rig.daemon.start(&["--retain"])?;
    wait_both_attached(&rig)?;
    rig.daemon.stop()?;
    assert_eq!(drops()?, before);

    let cleanup = format!(
        "{} {} cleanup --run-dir {}",
        bpffs.launcher().join(" "),
        evpulse_lab::evpulse_binary()?.display(),
        rig.daemon.run_dir().display()
    );
    links.drop_in_turn(|| host.run(&cleanup).map(drop))?;
    ensure!(!has_filter(&rig)?);
    Ok(())
}

#[test]
#[ignore = "needs emulated NICs; `make matrix` runs it"]
fn igb_drops_its_link_once_as_the_doctor_says_and_works_in_copy_mode_and_zero_copy() -> Result<()> {
    let mut rig = ready(on_nics(&[5]))?;
    let links = Links::of(rig.host().netns())?;
    rig.host().netns().run("ethtool -L eth0 combined 2")?;
    wait_until("the link", WAIT_TIMEOUT, || links.is_up("eth0"))?;
    says(
        &doctor(&rig)?,
        &["eth0 (igb)", "only uplink will drop once"],
    )?;
    let outages = links.outages("eth0", || {
        rig.daemon.start(&[])?;
        main_job(&rig, NATIVE)
    })?;
    let kernel_log = rig.host().netns().run("dmesg | tail -n 30")?;
    assert_eq!(outages, 1, "{kernel_log}");
    says(&sockets(&rig)?, &["zc:0"])?;

    rig.daemon.stop()?;
    // As many as the sockets would have without regard to the NIC.
    rig.host().netns().run("ethtool -G eth0 rx 4096")?;
    rig.daemon.write_config(&zero_copy(&rig))?;
    rig.daemon.start(&[])?;
    main_job(&rig, NATIVE)?;
    says(
        &doctor(&rig)?,
        &["every start and stop", "may drop each time"],
    )?;
    says(&sockets(&rig)?, &["zc:1", "fr(entries:8192)"])
}

#[test]
#[ignore = "needs emulated NICs; `make matrix` runs it"]
fn igb_refuses_mtu_9000_which_is_explained_and_not_tried_again_until_the_mtu_changes() -> Result<()>
{
    let mut rig = ready(on_nics(&[6]).mtu(9000))?;
    let words = ["does not work at MTU 9000", "lower the MTU of eth0 to 3046"];
    says(&doctor(&rig)?, &words)?;
    rig.daemon.start(&[])?;
    is_explained(&rig, &words)?;
    main_job(&rig, PORT)?;
    let host = rig.host().netns();
    let refusals = || {
        let log = host.run("dmesg")?;
        anyhow::Ok(log.matches("is too small for the frame size").count())
    };
    // A link that goes and returns has not changed.
    host.run("ethtool --negotiate eth0")?;
    holds_for("it is not tried again", Duration::from_secs(7), || {
        Ok(refusals()? == 1)
    })?;

    host.ip("link set eth0 mtu 3046")?;
    rig.settle(NATIVE).map(drop)
}

#[test]
#[ignore = "needs emulated NICs; `make matrix` runs it"]
fn vmxnet3_works_and_loses_the_offload_that_the_doctor_names() -> Result<()> {
    let mut rig = ready(on_nics(&[7]))?;
    // Forwarding has turned it off.
    rig.host().netns().run("ethtool -K eth0 lro on")?;
    let words = ["eth0 (vmxnet3)", "is attached: rx-lro", "will drop once"];
    says(&doctor(&rig)?, &words)?;
    rig.daemon.start(&[])?;
    main_job(&rig, NATIVE)?;
    let offloads = rig.host().netns().run("ethtool -k eth0")?;
    says(&offloads, &["large-receive-offload: off"])
}

#[test]
#[ignore = "needs emulated NICs; `make matrix` runs it"]
fn e1000e_has_no_xdp_and_is_checked_at_the_monitor_port() -> Result<()> {
    let mut rig = ready(on_nics(&[8]))?;
    rig.daemon.start(&[])?;
    is_explained(&rig, &["has no native XDP", "xdp_mode = \"off\""])?;
    rig.settle(PORT).map(drop)
}

#[test]
#[ignore = "needs emulated NICs; `make matrix` runs it"]
fn virtio_net_works_at_mtu_9000_and_its_refusal_of_zero_copy_is_explained() -> Result<()> {
    let mut rig = ready(on_nics(&[9]).mtu(9000))?;
    says(
        &doctor(&rig)?,
        &["eth0 (virtio_net)", "is attached: rx-gro-hw, rx-checksum"],
    )?;
    rig.daemon.start(&[])?;
    main_job(&rig, NATIVE)?;

    rig.daemon.reload(&zero_copy(&rig))?;
    is_explained(
        &rig,
        &["zero-copy does not work at MTU 9000", "zero_copy = false"],
    )?;
    rig.host().netns().ip("link set eth0 mtu 1500")?;
    rig.daemon.wait_log("iommu_platform=on")?;
    is_explained(&rig, &["VIRTIO_F_ACCESS_PLATFORM", "iommu_platform=on"])
}

#[test]
#[ignore = "needs emulated NICs; `make matrix` runs it"]
fn virtio_net_works_with_zero_copy_once_it_has_iommu_platform() -> Result<()> {
    let mut rig = ready(on_nics(&[10]))?;
    rig.daemon.write_config(&zero_copy(&rig))?;
    rig.daemon.start(&[])?;
    main_job(&rig, NATIVE)?;
    says(&sockets(&rig)?, &["zc:1"])
}
