//! Connection counts from conntrack and HAProxy, the drains that wait for them, and their warnings.

use std::fs;
use std::net::{Ipv4Addr, SocketAddr, UdpSocket};
use std::process::Stdio;

use anyhow::{Context, Result, ensure};
use evpulse_lab::haproxy::Haproxy;
use evpulse_lab::{
    Client, Connection, Daemon, Family, Lab, VNI, WAIT_TIMEOUT, plan, pool_config, tenant_config,
    wait_for,
};
use serde_json::{Value, json};

use crate::api::{call, get, refused};
use crate::{UNCHECKED, address, expect};

const BACKEND: &str = "198.18.0.11:80";

fn vip(family: Family, id: u8) -> SocketAddr {
    (plan::vip(family, id), 80).into()
}

fn pool(name: &str, tenant: &str, backend: SocketAddr, frontend: SocketAddr) -> String {
    pool_config(name, tenant, &[backend]) + &format!("frontends = ['{frontend}']\n{UNCHECKED}")
}

fn open(client: &Client, to: SocketAddr) -> Result<Connection> {
    wait_for("a connection", WAIT_TIMEOUT, || {
        let mut connection = client.open(to)?;
        connection.request()?;
        Ok(connection)
    })
}

/// Waits until the status gives the first backend of each pool these connections.
fn wait_counts(daemon: &Daemon, wanted: Value) -> Result<()> {
    wait_for(&format!("the counts {wanted}"), WAIT_TIMEOUT, || {
        let status = get(daemon, "/v1/status")?;
        let pools = status["pools"].as_array().into_iter().flatten();
        let counts = pools.map(|pool| {
            let name = pool["name"].as_str().unwrap_or_default().to_owned();
            (name, pool["backends"][0]["connections"].clone())
        });
        let counts = Value::Object(counts.collect());
        ensure!(counts == wanted, "they are {counts}");
        Ok(())
    })
}

#[test]
fn conntrack_counts_each_pools_own_open_connections() -> Result<()> {
    const RED: u32 = 10200;
    let lab = Lab::simulated()?;
    lab.add_tenant(RED)?;
    let (mut config, mut clients, mut backends) = (String::new(), Vec::new(), Vec::new());
    for (name, vni) in [("blue", VNI), ("red", RED)] {
        lab.host(1).add_svi_in_table(vni, vni)?;
        let client = lab.add_client(1)?;
        backends.push(lab.backend(2, 11).tenant(vni).start()?);
        config += &tenant_config(name, vni);
        config += &format!("ingress = ['{}']\nmark = {vni}\n", client.host_port());
        config += &pool(name, name, address(11, 80), vip(Family::V4, 1));
        clients.push(client);
    }
    let [v4, v6] = Family::BOTH.map(|family| backends[0].address(family, 80));
    backends[0].listen_udp(v4)?;
    config += &pool("six", "blue", v6, vip(Family::V6, 1));
    config += &(pool("dns", "blue", v4, vip(Family::V4, 1)) + "protocol = 'udp'\n");
    config += &(pool_config("unbalanced", "blue", &[v4]) + UNCHECKED);
    let config = |second| {
        let second = pool("second", "blue", v4, vip(Family::V4, second));
        format!("[output.nftables]\n{config}{second}")
    };
    let daemon = lab.host(1).start_daemon(&config(2))?;

    let (blue, red) = (&clients[0], &clients[1]);
    let mut held = vec![open(blue, vip(Family::V6, 1))?];
    for (client, id) in [
        (blue, 1),
        (red, 1),
        (red, 1),
        (red, 1),
        (blue, 2),
        (blue, 2),
    ] {
        held.push(open(client, vip(Family::V4, id))?);
    }
    // These end in TIME_WAIT.
    blue.requests(vip(Family::V4, 1), 5)?;
    blue.netns().enter(|| {
        let flow = UdpSocket::bind((Ipv4Addr::UNSPECIFIED, 0))?;
        flow.set_read_timeout(Some(WAIT_TIMEOUT))?;
        flow.send_to(b"who", vip(Family::V4, 1))?;
        Ok(flow.recv(&mut [0; 64])?)
    })?;
    // Another table's translation to the same backend is not ours.
    lab.host(1).netns().nft(&format!(
        "table ip other {{ chain in {{ type nat hook prerouting priority 0;
           ip daddr 203.0.113.99 tcp dport 80 meta mark set {VNI} dnat to {v4}; }}; }}"
    ))?;
    let _ = Connection::open(blue.netns(), vip(Family::V4, 99), WAIT_TIMEOUT / 600);
    let entries = lab.host(1).netns().run("conntrack -L --dst-nat")?;
    assert!(entries.contains("dst=203.0.113.99 "), "{entries}");
    let mut counts = json!({
        "blue": 1, "red": 3, "six": 1, "dns": 1, "second": 2, "unbalanced": null,
    });
    wait_counts(&daemon, counts.clone())?;

    // The connections through a frontend that is removed go on.
    daemon.write_config(&config(3))?;
    daemon.cli(&["reload"])?;
    held.push(open(blue, vip(Family::V4, 3))?);
    counts["second"] = json!(3);
    wait_counts(&daemon, counts)?;
    let report = get(&daemon, &format!("/v1/connections?backend={v4}&pool=red"))?;
    let red = json!({"pool": "red", "backend": BACKEND, "drained": false, "connections": 3});
    assert_eq!(report["backends"], json!([red]));
    refused(
        &daemon,
        "GET /v1/connections?backend=198.18.0.99",
        "",
        404,
        "no pool lists",
    )
}

/// Drains [`BACKEND`], which has these two connections, and sees the wait end with the last of them.
fn wait_ends_with_the_connections(daemon: &Daemon, mut held: Vec<Connection>) -> Result<()> {
    let phrases = ["after 1s, 2 connections are left on this host"];
    expect(daemon, &["drain", BACKEND, "--wait", "1s"], 1, &phrases)?;
    held[0].request()?;
    let mut command = daemon.command(&["drain", "--json", "--wait", BACKEND]);
    let mut waiting = command.stdout(Stdio::piped()).spawn()?;
    held.pop();
    wait_for("one to be left", WAIT_TIMEOUT, || {
        let said = expect(daemon, &["drain", "--wait", "0s", BACKEND], 1, &[])?;
        ensure!(said.contains("1 connection is left"), "it said {said}");
        Ok(())
    })?;
    ensure!(waiting.try_wait()?.is_none(), "it has not waited");
    drop(held);
    let output = waiting.wait_with_output()?;
    assert!(output.status.success(), "{output:?}");
    let said: Value = serde_json::from_slice(&output.stdout)?;
    assert_eq!(said["backends"][0]["connections"], 0, "{said}");
    Ok(())
}

#[test]
fn a_drain_waits_for_the_connections_that_conntrack_has() -> Result<()> {
    let lab = Lab::simulated()?;
    lab.host(1).add_svi(VNI)?;
    let (client, _backend) = (lab.add_client(1)?, lab.add_backend(2, 11)?);
    let web = vip(Family::V4, 1);
    let config = tenant_config("blue", VNI) + &pool("web", "blue", address(11, 80), web);
    let config = format!("[output.nftables]\n{config}");
    let mut daemon = lab.host(1).start_daemon(&config)?;
    let held = vec![open(&client, web)?, open(&client, web)?];
    daemon.kill()?;
    daemon.start(&[])?;
    wait_counts(&daemon, json!({"web": 2}))?;
    wait_ends_with_the_connections(&daemon, held)
}

#[test]
fn a_drain_waits_for_haproxys_sessions_and_never_takes_its_silence_for_none() -> Result<()> {
    let lab = Lab::simulated()?;
    lab.host(1).add_svi(VNI)?;
    let (client, _backend) = (lab.add_client(1)?, lab.add_backend(2, 11)?);
    let mut haproxy = Haproxy::new(lab.host(1).netns())?;
    let socket = haproxy.socket();
    let config = format!(
        "[output.haproxy]\nsocket = {socket:?}\n{}",
        tenant_config("blue", VNI)
    );
    let pools =
        ["web", "portless"].map(|it| pool_config(it, "blue", &[address(11, 80)]) + UNCHECKED);
    let daemon = lab.host(1).start_daemon(&(config + &pools.concat()))?;
    let phrases = ["nothing can count its connections", "cannot connect"];
    expect(&daemon, &["drain", BACKEND, "--wait", "1s"], 1, &phrases)?;
    wait_counts(&daemon, json!({"web": null, "portless": null}))?;
    daemon.cli(&["undrain", BACKEND])?;

    let [v4, v6] = Family::BOTH.map(|family| SocketAddr::new(client.link_ips(family)[0], 80));
    let haproxy_config = format!(
        "global\n stats socket {} level admin
         defaults\n timeout connect 10s\n timeout client 10m\n timeout server 10m
         listen web\n bind {v4}\n server b11 {BACKEND}
         listen portless\n bind {v6}\n server b11 198.18.0.11\n",
        socket.display()
    );
    fs::write(haproxy.config_path(), haproxy_config)?;
    haproxy.start()?;
    let held = vec![open(&client, v4)?, open(&client, v6)?];
    wait_counts(&daemon, json!({"web": 1, "portless": 1}))?;
    wait_ends_with_the_connections(&daemon, held)
}

#[test]
fn draining_a_pools_last_served_backend_says_what_new_connections_get() -> Result<()> {
    let lab = Lab::simulated()?;
    let _backend = lab.add_backend(2, 11)?;
    let config = tenant_config("blue", VNI)
        + &pool_config("web", "blue", &[address(21, 80), address(22, 80)])
        + UNCHECKED
        + "[[pool]]\nname = 'db'\ntenant = 'blue'
           backends = ['198.18.0.23:80', { address = '198.18.0.24:80', backup = true }]\n"
        + UNCHECKED
        + &pool_config("lenient", "blue", &[address(11, 80), address(11, 81)])
        + "when_empty = 'all'\n";
    let daemon = lab.host(1).start_daemon(&config)?;
    daemon.wait_backend(address(11, 80), "up", "ok")?;
    daemon.wait_backend(address(11, 81), "down", "refused")?;

    let said = expect(&daemon, &["drain", "198.18.0.21"], 0, &[": drained"])?;
    assert!(!said.contains("warning"), "{said}");
    let refusal = "pool web has no other IPv4 backend in service, so new connections are refused";
    expect(&daemon, &["drain", "198.18.0.22"], 0, &["warning", refusal])?;
    daemon.wait_log(refusal)?;
    for (backend, fate) in [
        ("198.18.0.23", "go to its backup"),
        (BACKEND, "go to a backend that is not known to be healthy"),
    ] {
        let outcome = call(
            &daemon,
            &format!("POST /v1/drain?backend={backend}"),
            "",
            200,
        )?;
        let warning = outcome["warnings"][0].as_str().context("no warning")?;
        assert!(warning.contains(fate), "{warning}");
    }

    let phrases = ["nothing can count", "neither the nftables nor the HAProxy"];
    expect(&daemon, &["drain", BACKEND, "--wait"], 1, &phrases)?;
    for (args, code, phrase) in [
        (&["drain"][..], 2, "give a backend's ADDRESS"),
        (&["drain", BACKEND, "--wait", "soon"], 2, "soon"),
        (
            &["drain", BACKEND, "--wait", BACKEND],
            2,
            "takes a duration",
        ),
        (&["drain", BACKEND, "--host"], 2, "cannot be used with"),
        (&["undrain", BACKEND, "--wait"], 2, "unexpected argument"),
        (
            &["drain", BACKEND, "--fleet"],
            1,
            "this host is in no fleet",
        ),
    ] {
        expect(&daemon, args, code, &[phrase])?;
    }
    Ok(())
}

#[test]
fn a_drain_of_the_host_outlasts_a_reboot_and_stays_out_of_the_releases_file() -> Result<()> {
    let lab = Lab::simulated()?;
    let mut daemon = lab.host(1).start_daemon("name = 'hv1'")?;
    expect(&daemon, &["drain", "--host"], 0, &["host hv1: drained"])?;
    let again = call(&daemon, "POST /v1/host/drain", "", 200)?;
    assert_eq!(again["action"], "unchanged");
    assert!(!daemon.state_dir().join("objects.json").exists());
    for is_drained in [json!(true), json!(null)] {
        daemon.kill()?;
        fs::remove_dir_all(daemon.run_dir())?;
        daemon.start(&[])?;
        assert_eq!(get(&daemon, "/v1/status")?["host_drained"], is_drained);
        expect(&daemon, &["undrain", "--host"], 0, &["host hv1: un"])?;
    }
    Ok(())
}
