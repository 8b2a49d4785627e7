//! Reaching the database: TLS, a cluster, and servers that evpulse cannot use.

use std::time::Duration;

use anyhow::Result;
use evpulse_lab::ovn::{Central, Interconnect};
use evpulse_lab::{Family, Lab, holds_for};

use crate::{
    OFFLINE, ONLINE, balancer, config, nbctl, wait_error, wait_interconnect_status, wait_no_error,
    wait_warnings,
};

#[test]
#[ignore = "needs Debian sid's OVN; `make matrix` runs it"]
fn tls_works_and_each_server_that_will_not_do_is_named_with_the_cause() -> Result<()> {
    let lab = Lab::new()?;
    let netns = lab.host(1).netns();
    let ovn = Central::start(netns)?;
    let backend = lab.add_backend(2, 12)?;
    let address = backend.address(Family::V4, 80);
    nbctl(&ovn, &balancer("web", "tcp", "203.0.113.10:80", &[address]))?;
    ovn.make_pki()?;
    ovn.run(
        r#"ovn-sbctl set-connection pssl:7000:127.0.0.1 role=ovn-controller pssl:7001:127.0.0.1 \
               role= read-only ptcp:7002:127.0.0.1
           sed 's/"remote": {/"other": {/; /"cksum"/d' $USR/share/ovn/ovn-sb.ovsschema >old.schema
           ovsdb-tool create old.db old.schema"#,
    )?;
    let serve = |name: &str, database: &str| {
        let script = format!("exec ovsdb-server {database} --remote=punix:$PWD/{name}.sock");
        netns.spawn(name, &mut ovn.command(&script))
    };
    let _old = serve("old", "old.db")?;
    let _relay = serve("relay", "relay:OVN_Southbound:$OVN_SB_DB")?;
    let unix = |name: &str| config(&format!("unix:{}.sock", ovn.path(name).display()));
    let tls = |port: u16| {
        let files = [
            "client-privkey.pem",
            "client-cert.pem",
            "pki/switchca/cacert.pem",
        ];
        let [key, certificate, authority] = files.map(|file| ovn.path(file));
        config(&format!("ssl:127.0.0.1:{port}"))
            + &format!("key_file = {key:?}\ncert_file = {certificate:?}\nca_file = {authority:?}\n")
    };

    let daemon = lab.host(1).start_daemon(&unix("nothing"))?;
    for (config, cause) in [
        (
            unix("nothing"),
            "nothing.sock: cannot connect: No such file",
        ),
        (unix("nb"), "does not serve OVN_Southbound"),
        (unix("old"), "older than 25.09"),
        (unix("relay"), "it is a relay"),
        (tls(7001), "no RBAC role"),
        (
            tls(7000).replace("switchca", "controllerca"),
            "invalid peer certificate",
        ),
        (tls(7000) + "server_name = 'another'", "not valid for name"),
        (
            tls(7000).replace("client-privkey", "lost"),
            "cannot use key_file /",
        ),
        (
            tls(7000).replace("client-privkey", "server-privkey"),
            "key_file with cert_file",
        ),
    ] {
        daemon.reload(&config)?;
        wait_error(&daemon, cause)?;
        assert!(ovn.has_status(address, "")?, "written despite {cause}");
    }

    // It lets each connection in, and refuses the lock.
    daemon.reload(&config("tcp:127.0.0.1:7002"))?;
    wait_error(&daemon, "not read-only")?;
    let lines = || daemon.log().matches("Southbound database").count();
    let logged = lines();
    holds_for("the log to stay quiet", Duration::from_secs(1), || {
        Ok(lines() == logged)
    })?;
    assert!(ovn.has_status(address, "")?, "written though read-only");

    daemon.reload(&tls(7000))?;
    ovn.wait_status(address, ONLINE)?;
    wait_no_error(&daemon)?;
    let generation = daemon.status()?.generation;
    daemon.reload(&(tls(7000) + "server_name = 'server'"))?;
    daemon.wait_status("the reload", |status| Ok(status.generation > generation))?;
    backend.stop(address)?;
    ovn.wait_status(address, OFFLINE)
}

#[test]
#[ignore = "needs Debian sid's OVN; `make matrix` runs it"]
fn the_leader_of_a_cluster_is_followed_when_it_resigns_dies_or_freezes() -> Result<()> {
    let lab = Lab::new()?;
    let mut ovn = Central::with_servers(lab.host(1).netns(), 3)?;
    let backend = lab.add_backend(2, 12)?;
    let address = backend.address(Family::V4, 80);
    nbctl(&ovn, &balancer("web", "tcp", "203.0.113.10:80", &[address]))?;
    let daemon = (lab.host(1)).start_daemon(&(config(&ovn.tcp()) + "timeout = '2s'"))?;
    daemon.wait_backend(address, "up", "ok")?;
    ovn.wait_status(address, ONLINE)?;

    // A leader that resigns keeps its clients.
    let leader = ovn.leader()?;
    ovn.run(&format!(
        "ovs-appctl -t $PWD/sb{leader}.ctl cluster/failure-test transfer-leadership"
    ))?;
    daemon.wait_log("lost OVN's Southbound database: it is not the leader")?;
    backend.stop(address)?;
    ovn.wait_status(address, OFFLINE)?;

    let leader = ovn.leader()?;
    ovn.kill_server(leader);
    backend.listen(address)?;
    ovn.wait_status(address, ONLINE)?;
    ovn.start_server(leader)?;

    // `ovn-sbctl` would wait for the frozen server, so another is asked by name.
    let leader = ovn.leader()?;
    wait_no_error(&daemon)?;
    ovn.pause_server(leader, true)?;
    backend.stop(address)?;
    daemon.wait_log("it has been silent for 2s")?;
    let other = (leader + 1) % 3;
    let sbctl = format!("ovn-sbctl --no-leader-only --db=unix:$PWD/sb{other}.sock");
    ovn.run(&format!(
        "row=$({sbctl} --bare --columns=_uuid list Service_Monitor)
         {sbctl} wait-until Service_Monitor $row status=offline"
    ))?;
    ovn.pause_server(leader, false)?;
    wait_no_error(&daemon)
}

#[test]
#[ignore = "needs Debian sid's OVN; `make matrix` runs it"]
fn the_interconnect_is_reached_over_tls_with_the_sections_keys() -> Result<()> {
    let lab = Lab::simulated()?;
    let ovn = Central::start(lab.host(2).netns())?;
    ovn.make_pki()?;
    let authority = ovn.path("pki/switchca/cacert.pem");
    let files = |name: &str| ["privkey", "cert"].map(|it| ovn.path(&format!("{name}-{it}.pem")));
    let mut interconnect = Interconnect::start(lab.host(1).netns())?;
    interconnect.kill_southbound();
    let [key, certificate] = files("server");
    interconnect.start_southbound_with(&format!(
        "--remote=pssl:6646:127.0.0.1 -p {key:?} -c {certificate:?} -C {authority:?}"
    ))?;
    interconnect.join(&ovn, "west")?;
    let backend = lab.add_backend(3, 13)?;
    let address = backend.address(Family::V4, 80);
    nbctl(&ovn, &balancer("web", "tcp", "203.0.113.10:80", &[address]))?;

    let [key, certificate] = files("client");
    let config = config(ovn.unix())
        + "ic_southbound = 'ssl:127.0.0.1'\n"
        + &format!("key_file = {key:?}\ncert_file = {certificate:?}\nca_file = {authority:?}\n");
    let daemon = (lab.host(1)).start_daemon(&config.replace("switchca", "controllerca"))?;
    wait_warnings(&daemon, &["invalid peer certificate"])?;
    daemon.reload(&config)?;
    wait_interconnect_status(&interconnect, address, ONLINE)?;
    ovn.wait_status(address, ONLINE)?;
    wait_warnings(&daemon, &[])
}
