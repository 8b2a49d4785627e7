//! Beside a real ovn-ic, and beside anything else that changes statuses.

use std::net::{SocketAddr, TcpListener};
use std::time::Instant;

use anyhow::Result;
use evpulse_lab::etcd::observer_config;
use evpulse_lab::ovn::{Central, Chassis, Interconnect};
use evpulse_lab::{Backend, Daemon, Family, Lab, Signal, WAIT_TIMEOUT, wait_until};

use crate::{
    OFFLINE, ONLINE, balancer, config, history, nbctl, output_error, section, transactions,
    wait_error, wait_interconnect_status, wait_more_checks, wait_no_error, wait_warnings,
};

const VIP: &str = "203.0.113.10:80";

/// The availability zone `west`, with a load balancer for one backend in the fabric.
struct West {
    interconnect: Interconnect,
    ovn: Central,
    address: SocketAddr,
    backend: Backend,
}

impl West {
    fn start(lab: &Lab) -> Result<Self> {
        let ovn = Central::start(lab.host(1).netns())?;
        let mut interconnect = Interconnect::start(lab.spine())?;
        interconnect.join(&ovn, "west")?;
        let backend = lab.add_backend(3, 13)?;
        let address = backend.address(Family::V4, 80);
        nbctl(&ovn, &balancer("web", "tcp", VIP, &[address]))?;
        Ok(Self {
            interconnect,
            ovn,
            address,
            backend,
        })
    }

    fn access(&self) -> String {
        format!("ic_southbound = '{}'\n", self.interconnect.unix())
    }

    /// Waits until the backend has this status in both databases.
    fn wait_both(&self, status: &str) -> Result<()> {
        wait_interconnect_status(&self.interconnect, self.address, status)?;
        self.ovn.wait_status(self.address, status)
    }
}

#[test]
#[ignore = "needs Debian sid's OVN; `make matrix` runs it"]
fn statuses_hold_only_with_access_to_the_interconnect_and_another_zones_check_goes_on() -> Result<()>
{
    let lab = Lab::new()?;
    let east = Central::start(lab.host(2).netns())?;
    let chassis = Chassis::start(&lab, 2, &east)?;
    let mut west = West::start(&lab)?;
    west.interconnect.join(&east, "east")?;
    let West { ovn, address, .. } = &west;

    // ovn-controller in `east` checks this backend, on one of its ports, for `west`.
    let distant: SocketAddr = "100.127.0.2:80".parse()?;
    let far = balancer("far", "tcp", "203.0.113.11:80", &[distant]);
    nbctl(
        ovn,
        &far.replace("fabric:198.18.0.250:evpn", "client:100.127.0.250:east"),
    )?;
    let east_goes_on = || {
        let listener = chassis.client().enter(|| Ok(TcpListener::bind(distant)?))?;
        ovn.wait_status(distant, ONLINE)?;
        drop(listener);
        ovn.wait_status(distant, OFFLINE)
    };

    let daemon = lab.host(1).start_daemon(&config(ovn.unix()))?;
    wait_error(&daemon, "set ic_southbound")?;
    let (start, before) = (Instant::now(), transactions(ovn)?);
    east_goes_on()?;
    let (written, seconds) = (transactions(ovn)? - before, start.elapsed().as_secs());
    assert!(
        written as u64 <= seconds + 1,
        "{written} writes in {seconds} s"
    );

    daemon.reload(&(config(ovn.unix()) + &west.access()))?;
    west.wait_both(ONLINE)?;
    wait_no_error(&daemon)?;
    west.backend.stop(*address)?;
    west.wait_both(OFFLINE)?;
    wait_more_failures(&daemon, *address)?;
    let settled = history(ovn, *address)?;
    east_goes_on()?;
    assert_eq!(history(ovn, *address)?, settled);
    assert_eq!(output_error(&daemon)?, None);
    wait_warnings(&daemon, &[])
}

fn wait_more_failures(daemon: &Daemon, address: SocketAddr) -> Result<()> {
    let checks = daemon.backend(address)?.checks;
    let checked = daemon.wait_status("another check", |it| {
        Ok(it.backend(address)?.checks > checks)
    });
    checked.map(drop)
}

#[test]
#[ignore = "needs Debian sid's OVN; `make matrix` runs it"]
fn a_new_backend_that_is_down_is_offline_in_the_interconnect_too() -> Result<()> {
    let lab = Lab::simulated()?;
    let mut west = West::start(&lab)?;
    let daemon = (lab.host(1)).start_daemon(&(config(west.ovn.unix()) + &west.access()))?;
    west.wait_both(ONLINE)?;
    let stranger = "create Service_Monitor ip=198.18.0.77 port=80 protocol=tcp logical_port=fabric \
        source_availability_zone=north target_availability_zone=evpn";
    let stranger = west.interconnect.sbctl(stranger)?;

    // The Southbound row is right before ovn-ic has made the interconnect's.
    west.ovn.run("ovs-appctl -t $PWD/ic.ctl pause")?;
    west.address = "198.18.0.23:80".parse()?;
    nbctl(
        &west.ovn,
        &balancer("new", "tcp", "203.0.113.11:80", &[west.address]),
    )?;
    daemon.wait_backend(west.address, "down", "no-route")?;
    west.ovn.wait_status(west.address, OFFLINE)?;
    west.ovn
        .run("ovs-appctl -t $PWD/ic.ctl resume; ovn-nbctl --wait=sb ls-add wakes-ovn-ic")?;
    west.wait_both(OFFLINE)?;
    assert_eq!(output_error(&daemon)?, None);
    let status = west
        .interconnect
        .sbctl(&format!("get Service_Monitor {} status", stranger.trim()))?;
    assert_eq!(status.trim(), "[]", "another zone's request was answered");
    Ok(())
}

#[test]
#[ignore = "needs Debian sid's OVN; `make matrix` runs it"]
fn an_interconnect_that_is_frozen_or_away_stops_no_southbound_write() -> Result<()> {
    let lab = Lab::simulated()?;
    let mut west = West::start(&lab)?;
    let config = config(west.ovn.unix()) + &west.access() + "timeout = '5m'";
    let daemon = lab.host(1).start_daemon(&config)?;
    west.wait_both(ONLINE)?;

    west.ovn.run("ovs-appctl -t $PWD/ic.ctl pause")?;
    west.interconnect.pause_southbound(true)?;
    west.backend.stop(west.address)?;
    west.ovn.wait_status(west.address, OFFLINE)?;
    west.interconnect.kill_southbound();
    wait_warnings(&daemon, &["ic-sb.sock: cannot connect"])?;
    west.backend.listen(west.address)?;
    west.ovn.wait_status(west.address, ONLINE)?;
    west.backend.stop(west.address)?;
    west.ovn.wait_status(west.address, OFFLINE)?;
    assert_eq!(output_error(&daemon)?, None);

    west.interconnect.start_southbound()?;
    west.wait_both(OFFLINE)?;
    wait_warnings(&daemon, &[])
}

#[test]
#[ignore = "needs Debian sid's OVN; `make matrix` runs it"]
fn a_daemon_that_stops_waits_for_a_slow_interconnect_to_take_its_last_statuses() -> Result<()> {
    let lab = Lab::simulated()?;
    let west = West::start(&lab)?;
    let other = west.backend.address(Family::V4, 81);
    west.backend.listen(other)?;
    nbctl(
        &west.ovn,
        &balancer("other", "tcp", "203.0.113.11:80", &[other]),
    )?;
    let config = config(west.ovn.unix()) + &west.access() + "timeout = '5m'";
    let mut daemon = lab.host(1).start_daemon(&config)?;
    let wait_interconnect = |status| {
        let rows = || (west.interconnect).sbctl("--bare --columns=status list Service_Monitor");
        wait_until("both of the interconnect's rows", WAIT_TIMEOUT, || {
            Ok(rows()?.split_whitespace().eq([status; 2]))
        })
    };
    wait_interconnect(ONLINE)?;

    // The last statuses cannot be sent until the write of this verdict is answered.
    west.ovn.run("ovs-appctl -t $PWD/ic.ctl pause")?;
    west.interconnect.pause_southbound(true)?;
    west.backend.stop(other)?;
    west.ovn.wait_status(other, OFFLINE)?;
    daemon.signal(Signal::TERM)?;
    west.ovn.wait_status(west.address, OFFLINE)?;
    west.interconnect.pause_southbound(false)?;
    daemon.wait_exit()?;
    wait_interconnect(OFFLINE)
}

#[test]
#[ignore = "needs Debian sid's OVN; `make matrix` runs it"]
fn only_the_zones_writer_writes_to_the_interconnect() -> Result<()> {
    let lab = Lab::simulated()?;
    let west = West::start(&lab)?;
    let config_of = |host| observer_config(host) + &section(west.ovn.unix()) + &west.access();
    let first = lab.host(1).start_daemon(&config_of(1))?;
    west.wait_both(ONLINE)?;

    first.freeze()?;
    west.backend.netns().nft(
        "table inet shut { chain in { type filter hook input priority 0; ip saddr 198.18.0.242 drop; }; }",
    )?;
    let mut second = lab.host(2).start_daemon(&config_of(2))?;
    west.wait_both(OFFLINE)?;
    let journal = || std::fs::read_to_string(west.interconnect.path("ic-sb.db"));
    let before = journal()?;
    first.resume()?;
    wait_error(&first, "another evpulse writes it")?;
    wait_more_checks(&first, west.address)?;
    assert_eq!(journal()?, before);

    second.kill()?;
    west.wait_both(ONLINE)
}

#[test]
#[ignore = "needs Debian sid's OVN; `make matrix` runs it"]
fn a_status_that_keeps_being_changed_delays_no_other_and_is_put_right_when_that_ends() -> Result<()>
{
    let lab = Lab::simulated()?;
    let netns = lab.host(1).netns();
    let ovn = Central::start(netns)?;
    let backend = lab.backend(2, 12).ports(&[80, 81]).start()?;
    let [contested, other] = [80, 81].map(|port| backend.address(Family::V4, port));
    nbctl(&ovn, &balancer("web", "tcp", VIP, &[contested, other]))?;
    let daemon = lab.host(1).start_daemon(&config(ovn.unix()))?;
    let meddle = "row=$(ovn-sbctl --bare --columns=_uuid find Service_Monitor port=80)
        while ovn-sbctl wait-until Service_Monitor $row status=online -- set Service_Monitor $row status=error && [[ ! -e stop ]]; do :; done";
    let mut meddler = netns.spawn("meddler", &mut ovn.command(meddle))?;
    wait_error(
        &daemon,
        "keeps changing the status of 1 row, such as that of 198.18.0.12:80 to \"error\"",
    )?;
    backend.stop(other)?;
    ovn.wait_status(other, OFFLINE)?;

    std::fs::write(ovn.path("stop"), "")?;
    meddler.wait()?;
    ovn.wait_status(contested, ONLINE)?;
    wait_no_error(&daemon)
}
