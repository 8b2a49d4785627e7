//! Today's daemon opens all that the release stored, and says of it what the release said.

use std::fs;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use evpulse_lab::etcd::{Etcd, observer_config};
use evpulse_lab::{Daemon, Lab, Netns, WAIT_TIMEOUT, holds_for, pool_config, wait_for};
use serde_json::Value;

use crate::apply;
use crate::fixtures::{self, RECORDED_BOOT_ID};
use crate::reports::{self, ensure_includes, items};

/// How long the saved selections and the fleet's leases last, from the start of a test.
const REMAINING_LEASE: Duration = Duration::from_secs(600);

/// hv1's daemon on the release's directories. Its namespace has no fabric, no OVN and no etcd, so
/// all that it knows comes from those directories.
struct Restarted {
    daemon: Daemon,
    netns: Netns,
    _lab: Lab,
}

impl Restarted {
    fn start() -> Result<Self> {
        let lab = Lab::simulated()?;
        let netns = lab.add_netns("alone")?;
        let southbound = format!("unix:{}", netns.path("absent.sock").display());
        let fleet = "[fleet]\netcd = ['http://127.0.0.1:2379']\n";
        let mut daemon = Daemon::new(&netns, &fixtures::hv1_config(&southbound, fleet)?)?;
        let (state, run) = (daemon.state_dir(), daemon.run_dir());
        fs::create_dir(&state)?;
        fs::create_dir(&run)?;
        for (name, copy) in [
            ("state/objects.json", state.join("objects.json")),
            ("run/imports.json", run.join("imports.json")),
        ] {
            fs::copy(fixtures::path(name), copy)?;
        }
        fs::write(run.join("handover.json"), handover_of_this_boot()?)?;
        daemon.start(&["--retain"])?;
        Ok(Self {
            daemon,
            netns,
            _lab: lab,
        })
    }
}

/// A handover holds only within one boot, and its times count from that boot's start.
fn handover_of_this_boot() -> Result<String> {
    let uptime = fs::read_to_string("/proc/uptime")?;
    let uptime = uptime.split(' ').next().context("there is no uptime")?;
    let until = Duration::from_secs_f64(uptime.parse()?) + REMAINING_LEASE;
    let text = fixtures::read("run/handover.json")?;
    let text = text.replace(RECORDED_BOOT_ID, &fixtures::boot_id()?);
    let mut handover: Value = serde_json::from_str(&text)?;
    for pool in handover["pools"].as_array_mut().context("no pools")? {
        if pool["until"].is_number() {
            pool["until"] = u64::try_from(until.as_nanos())?.into();
        }
    }
    Ok(handover.to_string())
}

/// Waits until `report` gives all that the release reported under this name.
fn wait_as_released(name: &str, report: impl Fn() -> Result<Value>) -> Result<()> {
    let released = fixtures::read_json(&format!("reported/{name}.json"))?;
    wait_for(&format!("the release's {name}"), WAIT_TIMEOUT, || {
        ensure_includes(&report()?, &released)
    })
}

#[test]
fn stored_and_imported_objects_keep_their_definitions() -> Result<()> {
    let host = Restarted::start()?;
    wait_as_released("objects", || reports::objects(&host.daemon))
}

#[test]
fn saved_selections_and_drains_are_served() -> Result<()> {
    let host = Restarted::start()?;
    wait_as_released("selections", || reports::selections(&host.daemon))?;
    wait_as_released("nftables", || reports::nftables_backends(&host.netns))
}

#[test]
fn a_write_to_the_released_store_gets_a_new_generation_and_loses_nothing() -> Result<()> {
    let mut host = Restarted::start()?;
    apply(&host.daemon, &[], &pool_config("new", "blue", &[]))?;
    let last_given = fixtures::read_json("state/objects.json")?["generation"].as_u64();
    let last_given = last_given.context("the store has no generation")?;

    for end in [Daemon::kill, Daemon::stop] {
        end(&mut host.daemon)?;
        host.daemon.start(&["--retain"])?;
        let new = reports::get(&host.daemon, "/v1/pools/new")?;
        ensure!(new["generation"].as_u64() > Some(last_given), "{new}");
        wait_as_released("objects", || reports::objects(&host.daemon))?;
    }
    Ok(())
}

#[test]
fn saved_selections_outlast_further_restarts() -> Result<()> {
    let mut host = Restarted::start()?;
    // With this write, today's daemon has stored the drains too.
    apply(&host.daemon, &[], &pool_config("new", "blue", &[]))?;
    for end in [Daemon::kill, Daemon::stop] {
        end(&mut host.daemon)?;
        host.daemon.start(&["--retain"])?;
        wait_as_released("selections", || reports::selections(&host.daemon))?;
        wait_as_released("nftables", || reports::nftables_backends(&host.netns))?;
    }
    Ok(())
}

/// An etcd with the release's records, as if its three hosts were alive.
fn released_etcd(lab: &Lab) -> Result<Etcd> {
    let etcd = Etcd::start(lab)?;
    let granted = etcd.ctl(&["lease", "grant", &REMAINING_LEASE.as_secs().to_string()])?;
    let lease = granted.split(' ').nth(1).context("etcd gave no lease")?;
    for record in items(&fixtures::read_json("etcd.json")?) {
        let [key, value] = ["key", "value"].map(|it| record[it].as_str().unwrap_or_default());
        let lease = if record["leased"] == true { lease } else { "0" };
        etcd.ctl(&["put", key, value, "--lease", lease])?;
    }
    Ok(etcd)
}

#[test]
fn etcd_records_give_the_same_verdicts_and_are_left_as_they_are() -> Result<()> {
    let lab = Lab::simulated()?;
    let etcd = released_etcd(&lab)?;
    let config = fixtures::follower_config(&lab.dir().join("absent.sock"), &etcd.config());
    let follower = lab.host(4).start_daemon(&config)?;
    wait_as_released("fleet", || reports::fleet(&follower))?;

    // A pool that no live host offers is deleted after two seconds.
    let records = fixtures::read_json("etcd.json")?;
    holds_for("every record is there", Duration::from_secs(3), || {
        let stored = etcd.ctl(&["get", "--prefix", "/evpulse/"])?;
        for record in items(&records) {
            let [key, value] = ["key", "value"].map(|it| record[it].as_str().unwrap_or_default());
            ensure!(stored.contains(&format!("{key}\n{value}\n")), "{key}");
        }
        Ok(true)
    })
}

#[test]
fn a_source_that_a_released_host_has_claimed_is_not_taken() -> Result<()> {
    let lab = Lab::simulated()?;
    let etcd = released_etcd(&lab)?;
    let config = observer_config(2).replace("hv2", "newcomer") + &etcd.config();
    let newcomer = lab.host(4).start_daemon(&config)?;
    wait_for("a conflict with hv2", WAIT_TIMEOUT, || {
        let tenant = &newcomer.status_json()?["tenants"][0];
        let names_holder = tenant["problem"].to_string().contains("hv2");
        ensure!(tenant["source"] == "conflict" && names_holder, "{tenant}");
        Ok(())
    })
}
