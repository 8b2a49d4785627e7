//! Changes, ours and others', and what they must leave alone.

use std::net::SocketAddr;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use evpulse_engine::Backend;
use evpulse_engine::selection::Target;
use evpulse_lab::{Family, WAIT_TIMEOUT, holds_for, wait_until};

use crate::rig::*;

/// Each round changes the selection and the lease. Some reload the config or restart the output.
fn churn(rounds: u64, requests: &AtomicUsize) -> Result<()> {
    let mut balancer = Balancer::new();
    for round in 0..rounds {
        let mut config = web();
        if round % 16 >= 8 {
            config.pools.push(config.pools[0].clone());
            config.pools[1].name = "other".into();
            config.pools[1].frontends = vec![frontend(Family::V4, 2)];
        }
        if round % 20 == 19 {
            balancer = Balancer::new();
        }
        let members = [(11, 1), (12, 1), (13, 1)];
        let members = &members[round as usize % 3..];
        // A lease that comes earlier is always written.
        let lease = HOUR - Duration::from_secs(60 * (round % 50));
        balancer.reconcile(&snapshot(&config, members, Some(lease), &[]))?;
        let before = requests.load(Ordering::Relaxed);
        wait_until("a request", WAIT_TIMEOUT, || {
            Ok(requests.load(Ordering::Relaxed) > before)
        })?;
    }
    Ok(())
}

#[test]
fn no_request_fails_through_changes_renewals_reloads_and_restarts() -> Result<()> {
    let mut rig = Rig::new()?;
    rig.reconcile(&serving(&web(), &[(11, 1)]))?;
    let [v4, v6] = Family::BOTH.map(|family| frontend(family, 1));
    let mut lasting = [
        rig.client.open(v4)?,
        rig.client.open(v6)?,
        evpulse_lab::Connection::open(rig.host(), v4, WAIT_TIMEOUT)?,
    ];
    let mut still_with_b11 = || {
        for connection in &mut lasting {
            assert_eq!(connection.request()?, "b11");
        }
        anyhow::Ok(())
    };

    let (host, requests) = (rig.host(), AtomicUsize::new(0));
    std::thread::scope(|scope| {
        let churn = scope.spawn(|| host.enter(|| churn(200, &requests)));
        while !churn.is_finished() {
            rig.client.requests(v4, 3)?;
            rig.client.requests(v6, 3)?;
            still_with_b11()?;
            requests.fetch_add(1, Ordering::Relaxed);
        }
        churn.join().expect("the churn does not panic")
    })?;

    wait_until("the frontends to refuse", WAIT_TIMEOUT, || {
        rig.reconcile(&serving(&web(), &[]))?;
        Ok(rig.refuses().is_ok())
    })?;
    still_with_b11()?;
    // A chain of the wrong type takes a whole new table.
    rig.host().nft(
        "flush chain inet evpulse guard_output
         delete chain inet evpulse guard_output
         add chain inet evpulse guard_output { type filter hook input priority 0; }",
    )?;
    let mut no_pools = web();
    no_pools.pools.clear();
    wait_until("the table to be replaced", WAIT_TIMEOUT, || {
        rig.reconcile(&serving(&no_pools, &[]))?;
        Ok(!rig.rules()?.contains("hook input"))
    })?;
    still_with_b11()
}

#[test]
fn a_lease_is_renewed_in_time_but_not_for_every_snapshot() -> Result<()> {
    let mut rig = Rig::new()?;
    let lease = Duration::from_secs(8);
    let renew = |rig: &mut Rig| rig.reconcile(&snapshot(&web(), &[(11, 1)], Some(lease), &[]));
    renew(&mut rig)?;
    let generation = |rig: &Rig| -> Result<u32> {
        // An echoed commit names the generation that it made.
        let echo = rig
            .host()
            .run("nft --echo --handle add table inet count\\; delete table inet count")?;
        let number = echo
            .split("new generation ")
            .nth(1)
            .and_then(|it| it.split(' ').next());
        Ok(number.unwrap_or(&echo).parse()?)
    };
    let (first, start) = (generation(&rig)?, Instant::now());
    holds_for("requests succeed", lease + Duration::from_secs(1), || {
        renew(&mut rig)?;
        Ok(rig.client.request(frontend(Family::V4, 1))? == "b11")
    })?;
    let commits = u64::from(generation(&rig)? - first - 1);
    // A lease is rewritten when that gains 400 ms.
    assert!(
        (1..=start.elapsed().as_millis() as u64 / 400 + 1).contains(&commits),
        "{commits}"
    );
    Ok(())
}

#[test]
fn any_edit_of_the_table_is_repaired_and_edits_of_others_are_ignored() -> Result<()> {
    let mut rig = Rig::new()?;
    let wanted = snapshot(&web(), &[(11, 1)], Some(HOUR), &[(12, 1)]);
    rig.reconcile(&wanted)?;
    // Without what a new load changes: the times of leases.
    let contents = |rig: &Rig| {
        let mut lines: Vec<_> = (rig.host().run("nft list table inet evpulse")?.lines())
            .map(|line| line.split(" timeout 59m").next().unwrap_or(line).to_owned())
            .collect();
        lines.sort();
        anyhow::Ok(lines)
    };
    let right = contents(&rig)?;
    let key = "203.0.113.1 . 80";
    for edit in [
        "flush ruleset".into(),
        "flush table inet evpulse".into(),
        "add table inet evpulse { flags dormant; }".into(),
        "insert rule inet evpulse balance accept".into(),
        "add chain inet evpulse extra { type filter hook forward priority 0; policy drop; }".into(),
        "flush set inet evpulse tcp6_frontends".into(),
        "flush set inet evpulse tcp6_leases".into(),
        "flush map inet evpulse tcp4_fallback".into(),
        format!("add element inet evpulse tcp4_serving {{ {key} . 1 : 198.18.0.13 . 80 }}"),
        format!(
            "delete element inet evpulse tcp4_leases {{ {key} }}
             add element inet evpulse tcp4_leases {{ {key} timeout 2h }}"
        ),
    ] {
        rig.host().nft(&edit)?;
        wait_until(&format!("the repair of: {edit}"), WAIT_TIMEOUT, || {
            rig.reconcile(&wanted)?;
            Ok(contents(&rig)? == right)
        })?;
    }
    rig.serves(&["b11"])?;

    let loaded = rig.rules()?;
    let mut round = 0;
    holds_for(
        "the table is not loaded again",
        Duration::from_secs(2),
        || {
            round += 1;
            rig.host().nft(&format!(
                "add table inet other\nadd chain inet other c{round}"
            ))?;
            let members = &[(11, 1), (12, 1)][round % 2..];
            let lease = [None, Some(HOUR), Some(Duration::ZERO)][round % 3];
            rig.reconcile(&snapshot(&web(), members, lease, members))?;
            Ok(rig.rules()? == loaded)
        },
    )
}

#[test]
fn thousands_of_backends_change_without_a_load() -> Result<()> {
    let mut rig = Rig::new()?;
    let mut config = web();
    let absent = (1..=4093).map(|port| SocketAddr::from(([198, 18, 0, 99], port)));
    config.pools[0].backends.extend(absent.map(Backend::from));
    let select = |count: u16| -> Snapshot {
        let mut snapshot = serving(&config, &[(11, 1)]);
        let absent = |port| Target {
            address: SocketAddr::from(([198, 18, 0, 99], port)),
            weight: 1,
        };
        snapshot.pools[0].v4.serving = (1..=count).map(absent).collect();
        snapshot
    };
    let slots = |rig: &Rig| {
        let listing = rig.host().run("nft list map inet evpulse tcp4_serving")?;
        anyhow::Ok(listing.matches("198.18.0.99").count())
    };
    rig.reconcile(&select(4096))?;
    let loaded = rig.rules()?;
    for count in [4095, 0, 4096] {
        rig.reconcile(&select(count))?;
        wait_until("the slots to be listed", WAIT_TIMEOUT, || {
            Ok(slots(&rig)? == usize::from(count))
        })?;
    }
    // The draw comes down from 4,096 slots to the few that are left.
    rig.reconcile(&serving(&config, &[(11, 1), (12, 1), (13, 1)]))?;
    rig.serves(&["b11", "b12", "b13"])?;
    ensure!(rig.rules()? == loaded, "the table was loaded again");
    Ok(())
}

#[test]
fn frontends_come_and_go_without_a_load_and_weights_take_few_elements() -> Result<()> {
    let mut rig = Rig::new()?;
    let weighted = [(11, 100), (12, 100), (13, 1)];
    rig.reconcile(&serving(&web(), &weighted))?;
    let loaded = rig.rules()?;
    let slots = rig.host().run("nft list map inet evpulse tcp4_serving")?;
    assert_eq!(slots.matches(" : 198.18.0.").count(), 7, "{slots}");

    let mut config = web();
    let mut other = config.pools[0].clone();
    (other.name, other.frontends) = ("other".into(), vec![frontend(Family::V4, 2)]);
    config.pools.push(other);
    rig.reconcile(&serving(&config, &[(12, 1)]))?;
    assert_eq!(rig.client.request(frontend(Family::V4, 2))?, "b12");
    rig.reconcile(&serving(&web(), &[(12, 1)]))?;
    let listing = rig.host().run("nft list table inet evpulse")?;
    assert!(
        !listing.contains(&frontend(Family::V4, 2).ip().to_string()),
        "{listing}"
    );
    ensure!(rig.rules()? == loaded, "the table was loaded again");
    Ok(())
}
