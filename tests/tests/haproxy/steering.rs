//! Servers follow health, whatever HAProxy and its operator do meanwhile.

use std::fs;
use std::time::Duration;

use anyhow::Result;
use evpulse_lab::{Daemon, Family, VNI, holds_for, pool_config, tenant_config};

use crate::{DOWN, Rig, UP, wait_says};

const CHECK: &str = "check = { port = 81, interval = '200ms', fall = 5, max_age = '1m' }\n";
/// evpulse reads HAProxy's state at least once in this time.
const TWO_POLL_INTERVALS: Duration = Duration::from_secs(2);

impl Rig {
    /// Starts HAProxy with the backend `web`, and then `more`.
    fn start_haproxy(&mut self, more: &str) -> Result<()> {
        let dir = self.haproxy.dir().display().to_string();
        let config = format!(
            "global
                stats socket {dir}/admin.sock level admin
                stats socket {dir}/operator.sock level operator
             defaults
                balance roundrobin
                timeout connect 10s
                timeout client 10m
                timeout server 10m
             listen web
                bind :80
                server b11 198.18.0.11:80
                server b12 198.18.0.12:80
                server b13 [2001:db8:100::13]:80\n{more}"
        );
        fs::write(self.haproxy.config_path(), config)?;
        self.haproxy.start()
    }

    /// A config with the output on `socket`, if any, and the pool `web`, which takes further keys.
    fn config(&self, socket: Option<&str>) -> String {
        let socket = socket.map(|name| self.haproxy.dir().join(name));
        let output = socket.map(|socket| format!("[output.haproxy]\nsocket = {socket:?}\n"));
        let backends = self
            .backends
            .iter()
            .zip([Family::V4, Family::V4, Family::V6]);
        let backends: Vec<_> = backends
            .map(|(it, family)| it.address(family, 80))
            .collect();
        let pool = pool_config("web", "blue", &backends);
        output.unwrap_or_default() + &tenant_config("blue", VNI) + &pool + CHECK
    }

    /// How often HAProxy has taken a server down.
    fn downs(&self) -> Result<usize> {
        let log = fs::read_to_string(self.lab.host(1).netns().path("haproxy.log"))?;
        Ok(log.matches(" is DOWN").count())
    }
}

#[test]
fn requests_follow_health_through_haproxys_reloads_and_its_operators_work() -> Result<()> {
    let mut rig = Rig::new()?;
    rig.start_haproxy("backend api\nserver b11 198.18.0.11:80\n")?;
    let all = ["b11", "b12", "b13"];

    // No server goes down for a moment when evpulse first starts, or restarts with one more pool.
    let mut daemon = Daemon::new(rig.lab.host(1).netns(), &rig.config(Some("admin.sock")))?;
    for end in [Daemon::stop, Daemon::kill] {
        daemon.start(&["--retain"])?;
        daemon.wait_all_up()?;
        end(&mut daemon)?;
    }
    let api = pool_config("api", "blue", &[rig.backends[0].address(Family::V4, 80)]);
    daemon.write_config(&(rig.config(Some("admin.sock")) + &api))?;
    daemon.start(&[])?;
    daemon.wait_all_up()?;
    rig.serves(&all)?;
    assert_eq!(rig.downs()?, 0);

    // Health moves new connections only.
    let open = |_| rig.client.open(rig.frontend());
    let mut established: Vec<_> = all.map(open).into_iter().collect::<Result<_>>()?;
    let mut names =
        || -> Result<Vec<_>> { established.iter_mut().map(|it| it.request()).collect() };
    let before = names()?;
    assert!(before.contains(&"b12".into()), "{before:?}");
    rig.set_healthy(1, false)?;
    rig.wait_serves(&["b11", "b13"])?;
    assert_eq!((rig.downs()?, names()?), (1, before));
    drop(established);

    // Each of these brings b12 up in HAProxy.
    rig.haproxy.reload()?;
    rig.wait_serves(&["b11", "b13"])?;
    rig.haproxy.kill()?;
    wait_says(&daemon, "outputs", "check that HAProxy runs", true)?;
    rig.haproxy.start()?;
    rig.wait_serves(&["b11", "b13"])?;
    (rig.haproxy).command("set server web/b12 state maint;set server web/b12 state ready")?;
    rig.wait_serves(&["b11", "b13"])?;

    // The operator's maintenance and drain outlast a failure and a recovery.
    (rig.haproxy).command("set server web/b11 state maint;set server web/b13 state drain")?;
    rig.set_healthy(0, false)?;
    rig.set_healthy(2, false)?;
    daemon.wait_backend(rig.backends[0].address(Family::V4, 80), "down", "refused")?;
    rig.haproxy
        .wait(&[("web/b11", "MAINT"), ("web/b13", DOWN)])?;
    rig.serves(&[])?;
    (0..3).try_for_each(|place| rig.set_healthy(place, true))?;
    daemon.wait_all_up()?;
    let operators = [("web/b11", "MAINT"), ("web/b12", UP), ("web/b13", "DRAIN")];
    rig.haproxy.wait(&operators)?;
    holds_for("the operator is obeyed", TWO_POLL_INTERVALS, || {
        rig.haproxy.expect(&operators)?;
        rig.serves(&["b12"]).map(|()| true)
    })?;
    (rig.haproxy).command("set server web/b11 state ready;set server web/b13 state ready")?;
    rig.serves(&all)?;

    // A frozen HAProxy holds up no verdict, and catches up.
    rig.haproxy.pause(true)?;
    wait_says(&daemon, "outputs", "no answer came", true)?;
    rig.set_healthy(0, false)?;
    daemon.wait_backend(rig.backends[0].address(Family::V4, 80), "down", "refused")?;
    rig.haproxy.pause(false)?;
    rig.wait_serves(&["b12", "b13"])?;

    // evpulse's own drain and policy.
    daemon.cli(&["drain", "2001:db8:100::13"])?;
    rig.wait_serves(&["b12"])?;
    rig.set_healthy(1, false)?;
    rig.wait_serves(&[])?;
    daemon.reload(&(rig.config(Some("admin.sock")) + "when_empty = 'all'\n"))?;
    rig.wait_serves(&["b11", "b12"])?;

    daemon.reload(&rig.config(None))?;
    rig.wait_serves(&all)
}

#[test]
fn what_haproxy_will_not_take_is_named_and_the_rest_is_steered() -> Result<()> {
    const MANY: u16 = 1000;
    let mut rig = Rig::new()?;
    let mut more = "backend odd
        server own 198.18.0.11:80 check inter 1h
        server follower 198.18.0.12:80 track own
        server stranger 198.18.0.99:80
        server portless 198.18.0.13
        backend other
        server same 198.18.0.13:80
        backend many\n"
        .to_owned();
    more.extend((1..=MANY).map(|port| format!("server s{port} 198.18.0.13:{port}\n")));
    rig.start_haproxy(&more)?;
    let at = |place: usize, port| rig.backends[place].address(Family::V4, port);
    let odd = pool_config("odd", "blue", &[0, 1, 2].map(|place| at(place, 80))) + CHECK;
    let many = Vec::from_iter((1..=MANY).map(|port| at(2, port)));
    let pools = odd + &pool_config("many", "blue", &many) + CHECK;

    let mut daemon = (rig.lab.host(1)).start_daemon(&rig.config(Some("operator.sock")))?;
    wait_says(&daemon, "outputs", "`level admin`", true)?;
    let config = rig.config(Some("admin.sock"));
    daemon.reload(&config.replace("\"web\"", "\"wbe\""))?;
    wait_says(&daemon, "warnings", "such as wbe", true)?;

    daemon.reload(&(config.clone() + &pools))?;
    (0..3).try_for_each(|place| rig.set_healthy(place, false))?;
    let names = Vec::from_iter((1..=MANY).map(|port| format!("many/s{port}")));
    let all = |status| {
        let names = names.iter().map(String::as_str).chain(["odd/portless"]);
        Vec::from_iter(names.map(|name| (name, status)))
    };
    rig.haproxy.wait(&all(DOWN))?;
    for warning in [
        "odd/own is left alone: it has a check of its own",
        "odd/follower: cannot change health on a tracking server",
        "odd/stranger is left alone: nothing checks it",
    ] {
        wait_says(&daemon, "warnings", warning, true)?;
    }
    let untouched = [("odd/own", "UP"), ("odd/stranger", UP), ("other/same", UP)];
    rig.haproxy.expect(&untouched)?;

    // Pools that are deleted are handed back, by a reload and across a restart.
    daemon.reload(&config)?;
    rig.haproxy.wait(&all(UP))?;
    daemon.reload(&(config.clone() + &pools))?;
    rig.haproxy.wait(&all(DOWN))?;
    daemon.stop()?;
    daemon.write_config(&config)?;
    daemon.start(&[])?;
    rig.haproxy.wait(&all(UP))?;
    wait_says(&daemon, "warnings", "HAProxy", false)?;
    rig.haproxy.expect(&[("web/b13", DOWN)])
}

#[test]
fn a_backup_takes_requests_only_while_its_primary_has_failed() -> Result<()> {
    let mut rig = Rig::new()?;
    rig.start_haproxy("")?;
    let backup = "{ address = '198.18.0.12:80', backup = true }";
    let config = (rig.config(Some("admin.sock"))).replace("\"198.18.0.12:80\"", backup);
    let daemon = (rig.lab.host(1)).start_daemon(&(config + "balance = 'source-ip'"))?;
    wait_says(&daemon, "warnings", "`balance source`", true)?;
    // b13 is the only one of its family.
    rig.wait_serves(&["b11", "b13"])?;
    rig.set_healthy(0, false)?;
    rig.wait_serves(&["b12", "b13"])?;
    rig.set_healthy(0, true)?;
    rig.wait_serves(&["b11", "b13"])
}
