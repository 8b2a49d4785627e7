//! What a service manager and a package rely on: notifications, health, and cleaning up.

use std::io::ErrorKind;
use std::net::TcpStream;
use std::os::unix::net::UnixDatagram;
use std::time::Duration;

use anyhow::{Result, ensure};
use evpulse_lab::{Daemon, Lab, SOURCE_MAC, Signal, WAIT_TIMEOUT, config, wait_for, wait_until};
use evpulse_tests::FrozenThread;

use crate::api::{self, call, get};
use crate::{UNCHECKED, address, expect};

#[test]
fn the_watchdog_and_healthz_follow_the_probe_loop_alone() -> Result<()> {
    let lab = Lab::simulated()?;
    let netns = lab.host(1).netns();
    let manager = UnixDatagram::bind(netns.path("notify"))?;
    let daemon = &mut Daemon::new(netns, "version = 1")?;
    daemon.set_env("NOTIFY_SOCKET", &netns.path("notify").to_string_lossy());
    daemon.set_env("WATCHDOG_USEC", "2000000");
    daemon.spawn(&[])?;
    let receive = |timeout: Duration| {
        let mut message = [0; 256];
        manager.set_read_timeout(Some(timeout))?;
        // A receive with a timeout is not restarted after a signal.
        let length = loop {
            match manager.recv(&mut message) {
                Err(error) if error.kind() == ErrorKind::Interrupted => {}
                received => break received?,
            }
        };
        anyhow::Ok(String::from_utf8_lossy(&message[..length]).into_owned())
    };
    let next_state = || {
        wait_for("a change of state", WAIT_TIMEOUT, || {
            let message = receive(WAIT_TIMEOUT)?;
            ensure!(message != "WATCHDOG=1");
            Ok(message)
        })
    };
    assert_eq!(receive(WAIT_TIMEOUT)?, "READY=1");
    // With nothing to check, the watchdog is still notified.
    for _ in 0..2 {
        assert_eq!(receive(WAIT_TIMEOUT)?, "WATCHDOG=1");
    }
    wait_for("health", WAIT_TIMEOUT, || get(daemon, "/healthz"))?;

    let paused = FrozenThread::new(daemon, "probe")?;
    wait_for("ill health", WAIT_TIMEOUT, || {
        call(daemon, "GET /healthz", "", 503)
    })?;
    while receive(Duration::from_millis(1)).is_ok() {}
    // A reload still works, and does not notify the watchdog.
    daemon.signal(Signal::HUP)?;
    assert!(receive(WAIT_TIMEOUT)?.starts_with("RELOADING=1\nMONOTONIC_USEC="));
    assert_eq!(receive(WAIT_TIMEOUT)?, "READY=1");
    assert!(receive(Duration::from_millis(1200)).is_err());
    drop(paused);
    assert_eq!(receive(WAIT_TIMEOUT)?, "WATCHDOG=1");
    wait_for("health", WAIT_TIMEOUT, || get(daemon, "/healthz"))?;

    daemon.write_config("nonsense")?;
    expect(daemon, &["reload"], 2, &[])?;
    assert!(next_state()?.starts_with("RELOADING=1"));
    assert_eq!(next_state()?, "READY=1");
    daemon.stop()?;
    assert_eq!(next_state()?, "STOPPING=1");
    Ok(())
}

#[test]
fn the_tcp_listener_is_read_only_and_follows_the_config() -> Result<()> {
    let lab = Lab::simulated()?;
    let netns = lab.host(1).netns();
    let pools = config("web", &[address(11, 80)]) + UNCHECKED;
    let listening = |at: &str| format!("{pools}[http]\nlisten = \"{at}\"\n");
    let daemon = &lab.host(1).start_daemon(&listening("127.0.0.1:9750"))?;
    let ask = |at: &str, request: &str| {
        api::send(netns.enter(|| Ok(TcpStream::connect(at)?))?, request, "")
    };
    for path in ["/v1/status", "/v1/pools/web", "/v1/events"] {
        ask("127.0.0.1:9750", &format!("GET {path}"))?.expect(200)?;
    }
    for request in [
        "POST /v1/drain?backend=198.18.0.11",
        "POST /v1/probe?vni=10100&backend=198.18.0.11:80",
        "POST /v1/probe?vni=10100&backend=198.18.0.11:80&type=http",
        "POST /v1/reload",
        "POST /v1/apply",
        "PUT /v1/pools/db",
        "DELETE /v1/tenants/blue",
    ] {
        let refusal = ask("127.0.0.1:9750", request)?.expect(403)?;
        assert!(refusal["error"].to_string().contains("read-only"));
    }

    daemon.write_config(&listening("203.0.113.1:9750"))?;
    expect(
        daemon,
        &["reload"],
        1,
        &["cannot listen on 203.0.113.1:9750"],
    )?;
    assert_eq!(ask("127.0.0.1:9750", "GET /metrics")?.code, 200);
    daemon.write_config(&listening("0.0.0.0:9750"))?;
    daemon.cli(&["reload"])?;
    assert_eq!(ask("127.0.0.2:9750", "GET /metrics")?.code, 200);
    let mut events = ask("127.0.0.1:9750", "GET /v1/events")?;
    daemon.write_config(&pools)?;
    daemon.cli(&["reload"])?;
    wait_until("the events to end", WAIT_TIMEOUT, || {
        Ok(events.line().is_err())
    })?;
    assert!(ask("127.0.0.1:9750", "GET /metrics").is_err());
    Ok(())
}

#[test]
fn cleanup_removes_what_a_daemon_left_but_not_while_it_runs() -> Result<()> {
    let lab = Lab::new()?;
    let (_backend, netns) = (lab.add_backend(2, 11)?, lab.host(1).netns());
    let balanced = "frontends = [\"203.0.113.10:80\"]\n[output.nftables]\n";
    let daemon = &mut Daemon::new(netns, &(config("web", &[address(11, 80)]) + balanced))?;
    let (mac, handover) = (
        SOURCE_MAC.to_string(),
        daemon.run_dir().join("handover.json"),
    );
    let traces = || {
        let tables = netns.run("ip link; ip neighbour; bridge fdb; nft list tables")?;
        let marks = ["evp10100", &mac, "198.18.0.250", "inet evpulse"];
        let found = marks.iter().filter(|mark| tables.contains(**mark)).count();
        anyhow::Ok(found + usize::from(handover.exists()))
    };
    daemon.start(&[])?;
    wait_until("all to be in place", WAIT_TIMEOUT, || Ok(traces()? == 5))?;
    expect(daemon, &["cleanup"], 1, &["is running"])?;
    let stranger = &Daemon::new(netns, "version = 1")?;
    let listed = format!("{} has evp10100", daemon.run_dir().display());
    expect(stranger, &["cleanup"], 0, &[&listed, "touched no nftables"])?;
    assert!(!stranger.run_dir().exists());
    daemon.kill()?;
    assert_eq!(traces()?, 5);
    expect(daemon, &["cleanup", "--json"], 0, &["10100"])?;
    assert_eq!(traces()?, 0);
    wait_until("the route to go", WAIT_TIMEOUT, || {
        Ok(!lab.host(2).has_route(SOURCE_MAC, None)?)
    })?;
    expect(daemon, &["cleanup"], 0, &["withdrew 0 sources"])?;

    daemon.start(&[])?;
    wait_until("all to be back", WAIT_TIMEOUT, || Ok(traces()? == 5))?;
    daemon.kill()?;
    std::fs::remove_dir_all(daemon.run_dir())?;
    expect(daemon, &["cleanup"], 0, &["withdrew 1 source"])?;
    assert_eq!(traces()?, 0);
    Ok(())
}
