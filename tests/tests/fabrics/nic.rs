//! evpulse as a neighbour on the NIC: queues, jumbo frames, other programs, crashes and pins.

use std::collections::BTreeSet;
use std::fs;
use std::net::UdpSocket;

use anyhow::{Context, Result, ensure};
use evpulse_lab::{
    Bpffs, Daemon, Family, Host, Lab, SOURCE_MAC, VNI, WAIT_TIMEOUT, pool_config, wait_for,
};
use serde_json::Value;

use crate::rig::{DIRECT_VNI, NATIVE, PORT, Rig, addresses, stays_up, tenant, wait_nic, wait_up};

/// The id of the XDP program on `eth0`.
fn program(host: &Host) -> Result<Option<u64>> {
    let links: Value = serde_json::from_str(&host.netns().run("ip -j link show eth0")?)?;
    Ok(links[0]["xdp"]["prog"]["id"].as_u64())
}

/// Waits until the filter has taken a reply on each of the first `queues` of `eth0`.
fn wait_replies_on_queues(host: &Host, queues: u16) -> Result<()> {
    wait_for("a reply on every queue", WAIT_TIMEOUT, || {
        let taken = "ethtool -S eth0 | grep -E 'rx_queue_.*_xdp_(redirect|tx):'";
        let counters = host.netns().run(taken)?;
        let used = counters.lines().filter(|line| !line.ends_with(": 0"));
        let used = BTreeSet::from_iter(used.filter_map(|line| line.split("_xdp_").next()));
        ensure!(used.len() == usize::from(queues), "{counters}");
        Ok(())
    })
}

#[test]
fn it_starts_at_once_after_each_of_50_kills_and_nothing_piles_up() -> Result<()> {
    let mut rig = Rig::running(Lab::simulated_builder().queues(2))?;
    let footprint = |rig: &Rig| {
        rig.host().netns().run(&format!(
            "ip -o link | wc -l
             bridge fdb show | grep -c {SOURCE_MAC}
             ip neighbour show nud all | grep -c {SOURCE_MAC}
             ls -A {} | wc -l",
            rig.daemon.run_dir().display()
        ))
    };
    let first = footprint(&rig)?;
    for kill in 1..=50 {
        rig.daemon.kill()?;
        rig.daemon.start(&[])?;
        // Some kills hit a daemon that is still starting.
        if kill % 3 != 0 {
            wait_up(&rig.daemon, NATIVE).with_context(|| format!("after kill {kill}"))?;
        }
    }
    rig.settle(NATIVE)?;
    assert_eq!(footprint(&rig)?, first);
    Ok(())
}

#[test]
fn every_queue_is_bound_as_queues_are_added_and_no_backend_is_blamed() -> Result<()> {
    let rig = Rig::running(Lab::simulated_builder().queues(4))?;
    wait_replies_on_queues(rig.host(), 4)?;
    let start = rig.daemon.status()?;

    // The spine forwards a frame on the queue by which it came, so the sender needs them too.
    for host in [1, 2] {
        rig.lab.host(host).set_queues(8)?;
    }
    wait_nic(&rig.daemon, "eth0", |nic| nic["queues"] == 8)?;
    wait_replies_on_queues(rig.host(), 8)?;
    rig.stays_up(&start, NATIVE)
}

#[test]
fn the_first_data_check_replaces_the_sockets_and_disturbs_nothing() -> Result<()> {
    let rig = Rig::running(Lab::simulated_builder().queues(4))?;
    let (start, filter) = (rig.daemon.status()?, program(rig.host())?);
    let logged = rig.daemon.log().len();

    // Nobody has this address, so the pool adds no probes.
    let pool =
        pool_config("app", "port", &["198.18.0.99:80".parse()?]) + "check = { type = \"http\" }\n";
    rig.daemon.reload(&(rig.config("auto") + &pool))?;
    rig.daemon.wait_log("sockets replaced")?;
    rig.daemon.reload(&rig.config("auto"))?;
    rig.stays_up(&start, NATIVE)?;

    wait_nic(&rig.daemon, "eth0", |nic| nic["queues"] == 4)?;
    assert_eq!(program(rig.host())?, filter);
    let log = rig.daemon.log().split_off(logged);
    assert!(!log.contains("WARN"), "{log}");
    Ok(())
}

#[test]
fn queues_can_be_removed_while_xdp_is_off() -> Result<()> {
    let rig = Rig::running(Lab::simulated_builder().queues(4))?;
    let shrink = || rig.host().set_queues(2);
    assert!(shrink().is_err(), "the kernel gave up a bound queue");

    rig.daemon.reload(&rig.config("off"))?;
    rig.settle(PORT)?;
    assert_eq!(program(rig.host())?, None);
    wait_for("the queues to be free", WAIT_TIMEOUT, shrink)?;

    rig.daemon.reload(&rig.config("auto"))?;
    wait_nic(&rig.daemon, "eth0", |nic| nic["queues"] == 2)?;
    rig.settle(NATIVE).map(drop)
}

#[test]
fn at_mtu_9000_checks_work_and_the_jumbo_frames_of_others_pass() -> Result<()> {
    let rig = Rig::running(Lab::simulated_builder().mtu(9000))?;
    let (near, far) = (rig.lab.add_backend(1, 11)?, &rig.backends[0]);
    let wire = rig.lab.spine().wire(&rig.host().uplinks()[0].spine_port)?;
    let jumbo: Vec<u8> = (0..=u8::MAX).cycle().take(8800).collect();
    for family in Family::BOTH {
        let [receiver, sender] = [&near, far].map(|backend| {
            let address = backend.address(family, 9);
            backend.netns().enter(|| Ok(UdpSocket::bind(address)?))
        });
        let receiver = receiver?;
        sender?.send_to(&jumbo, near.address(family, 9))?;
        receiver.set_read_timeout(Some(WAIT_TIMEOUT))?;
        let mut received = vec![0; 9000];
        let length = receiver.recv(&mut received)?;
        assert_eq!(received[..length], jumbo);
        wire.wait_frame("it in one frame", |frame| {
            frame.ends_with(&jumbo).then_some(())
        })?;
    }
    Ok(())
}

#[test]
fn backends_that_leave_their_checksums_unfinished_are_up() -> Result<()> {
    let rig = Rig::running(Lab::simulated_builder().backend_offload(true))?;
    assert_eq!(rig.daemon.status_json()?["rejected"]["tcp-checksum"], 0);
    rig.daemon.reload(&rig.config("off"))?;
    rig.settle(PORT).map(drop)
}

#[test]
fn generic_xdp_is_used_on_request() -> Result<()> {
    let mut rig = Rig::new(Lab::simulated_builder())?;
    rig.daemon.write_config(&rig.config("generic"))?;
    rig.daemon.start(&[])?;
    rig.settle("xdp-generic")?;
    let link = rig.host().netns().ip("link show eth0")?;
    assert!(link.contains("xdpgeneric"), "{link}");
    Ok(())
}

#[test]
fn another_xdp_program_is_named_and_left_and_checks_go_on_at_the_port() -> Result<()> {
    let mut rig = Rig::new(Lab::simulated_builder())?;
    let [source, object] = ["c", "o"].map(|suffix| rig.lab.dir().join(format!("other.{suffix}")));
    let passes_all = r#"__attribute__((section("xdp"))) int firewall(void *frame) { return 2; }"#;
    fs::write(&source, passes_all)?;
    let (source, object) = (source.display(), object.display());
    rig.host().netns().run(&format!(
        "clang -O2 -target bpf -c {source} -o {object}
         ip link set eth0 xdpdrv object {object} section xdp"
    ))?;
    let other = program(rig.host())?.context("it was not attached")?;

    rig.daemon.start(&[])?;
    rig.settle(PORT)?;
    let nic = wait_nic(&rig.daemon, "eth0", |nic| nic["receive"] == PORT)?;
    let named = format!("firewall (id {other})");
    assert!(nic["problem"].to_string().contains(&named), "{nic}");
    let warnings = rig.daemon.status_json()?["warnings"].to_string();
    assert!(
        warnings.contains("VTEP that sent them cannot be checked"),
        "{warnings}"
    );

    let stopped = rig.backends[0].address(Family::V4, 80);
    rig.backends[0].stop(stopped)?;
    rig.daemon.wait_backend(stopped, "down", "refused")?;
    rig.backends[0].listen(stopped)?;

    rig.daemon.stop()?;
    assert_eq!(program(rig.host())?, Some(other));

    // Told to insist, it waits for the NIC instead.
    rig.daemon.write_config(&rig.config("native"))?;
    rig.daemon.start(&[])?;
    wait_for("the sources to wait for it", WAIT_TIMEOUT, || {
        let tenant = &rig.daemon.status_json()?["tenants"][0];
        ensure!(
            tenant["source"] == "waiting" && tenant["problem"].to_string().contains(&named),
            "{tenant}"
        );
        Ok(())
    })?;
    assert_eq!(program(rig.host())?, Some(other));
    rig.host().netns().ip("link set eth0 xdpdrv off")?;
    rig.settle(NATIVE).map(drop)
}

#[test]
fn a_refusal_is_explained_and_the_nic_is_taken_once_the_remedy_is_applied() -> Result<()> {
    let mut rig = Rig::new(Lab::simulated_builder().queues(2))?;
    rig.host().netns().run("ethtool -L eth0 rx 1")?;
    rig.daemon.start(&[])?;
    rig.settle(PORT)?;
    let nic = wait_nic(&rig.daemon, "eth0", |nic| nic["problem"].is_string())?;
    let doctor = rig.daemon.cli(&["doctor"])?;
    for text in [nic["problem"].to_string(), rig.daemon.log(), doctor] {
        let words = ["its peer has more transmit queues", "ethtool -L"];
        assert!(words.iter().all(|it| text.contains(it)), "{text}");
    }

    // The kernel announces no such change.
    rig.host().netns().run("ethtool -L eth0 rx 2")?;
    rig.settle(NATIVE).map(drop)
}

#[test]
fn the_process_that_holds_the_queues_is_named_and_keeps_them() -> Result<()> {
    let rig = Rig::new(Lab::simulated_builder())?;
    let [by_port, direct] = rig.backends.each_ref().map(addresses);
    let mut first = rig
        .host()
        .start_daemon(&tenant("port", VNI, "", &by_port))?;
    let start = wait_up(&first, NATIVE)?;

    let second = rig
        .host()
        .start_daemon(&tenant("direct", DIRECT_VNI, "", &direct))?;
    stays_up(&second, &wait_up(&second, PORT)?, PORT)?;
    let named = format!(
        "queue 0 of eth0; AF_XDP is in use by evpulse (pid {})",
        first.pid()?
    );
    let nic = wait_nic(&second, "eth0", |nic| nic["receive"] == PORT)?;
    assert!(nic["problem"].to_string().contains(&named), "{nic}");
    stays_up(&first, &start, NATIVE)?;

    first.stop()?;
    stays_up(&second, &wait_up(&second, NATIVE)?, NATIVE)
}

#[test]
fn a_pinned_filter_outlives_its_daemon_harmlessly_and_is_swapped_in_place() -> Result<()> {
    let mut rig = Rig::new(Lab::simulated_builder())?;
    let (host, near) = (rig.lab.host(1), rig.lab.add_backend(1, 11)?);
    let bpffs = Bpffs::mount(host.netns())?;
    rig.daemon.set_launcher(bpffs.launcher());
    rig.daemon.start(&[])?;
    rig.settle(NATIVE)?;
    let pins = bpffs.pins()?;
    assert_eq!(pins.lines().count(), 1, "{pins}");

    // A crash, then a planned stop.
    let ends = [Daemon::kill, Daemon::stop];
    for (end, next_args) in ends.into_iter().zip([&["--retain"][..], &[]]) {
        let old = program(host)?.context("there is no filter")?;
        end(&mut rig.daemon)?;
        assert_eq!(program(host)?, Some(old));
        for address in addresses(&rig.backends[0]) {
            assert_eq!(near.netns().request(address)?, "b12");
        }
        rig.daemon.start(next_args)?;
        rig.settle(NATIVE)?;
        assert_ne!(program(host)?, Some(old));
        assert_eq!(bpffs.pins()?, pins);
    }

    rig.daemon.stop()?;
    assert_eq!((program(host)?, bpffs.pins()?.as_str()), (None, ""));
    Ok(())
}
