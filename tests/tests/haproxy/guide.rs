//! docs/haproxy.md from top to bottom, with the shipped config.

use std::fs;

use anyhow::Result;
use evpulse_lab::Daemon;
use evpulse_tests::{FrozenThread, Guide, freeze, relocate, repository};

use crate::{DOWN, Rig, UP};

#[test]
fn the_haproxy_guide_works_and_haproxy_notices_a_dead_evpulse() -> Result<()> {
    let mut rig = Rig::new()?;
    let netns = &rig.lab.host(1).netns().clone();
    let (dir, shipped) = (rig.haproxy.dir(), rig.lab.dir());
    let places = [
        ("/run/haproxy", &*dir),
        ("/etc/haproxy", &dir),
        ("/usr/share/evpulse/haproxy", &shipped),
        ("/usr/share/doc/evpulse", &repository("")),
    ];
    let config = fs::read_to_string(repository("packaging/haproxy/haproxy.cfg"))?;
    fs::write(shipped.join("haproxy.cfg"), relocate(&config, &places)?)?;
    let mut guide = Guide::read("haproxy.md", &places)?;

    // Checking another port keeps HAProxy's retries from hiding a request to a failed backend.
    let check = "check = { port = 81, interval = '200ms' }\n";
    let mut daemon = Daemon::new(netns, &(guide.take("toml")? + check))?;
    daemon.start(&[])?;
    guide.run(netns, &daemon)?;
    rig.haproxy.start()?;
    rig.wait_serves(&["b11", "b12", "b13"])?;
    rig.set_healthy(2, false)?;
    rig.wait_serves(&["b11", "b12"])?;
    guide.run(netns, &daemon)?;
    rig.serves(&["b12"])?;

    // With evpulse frozen, only the guide's commands keep failed servers down.
    freeze(&daemon)?;
    guide.run(netns, &daemon)?;
    guide.run(netns, &daemon)?;
    rig.haproxy.reload()?;
    let saved = [("web/b11", DOWN), ("web/b12", UP), ("web/b13", DOWN)];
    rig.haproxy.expect(&saved)?;
    daemon.resume()?;
    rig.wait_serves(&["b11", "b12"])?;

    // Frozen or killed, it leaves servers up, and HAProxy refuses connections by itself.
    let abandoned = [("evpulse/daemon", DOWN), ("web/b11", UP), ("web/b12", UP)];
    freeze(&daemon)?;
    rig.haproxy.wait(&abandoned)?;
    rig.serves(&[])?;
    daemon.resume()?;
    rig.wait_serves(&["b11", "b12"])?;

    let stalled = FrozenThread::new(&daemon, "probe")?;
    let expired = [
        ("evpulse/daemon", DOWN),
        ("web/b11", DOWN),
        ("web/b12", DOWN),
    ];
    rig.haproxy.wait(&expired)?;
    rig.serves(&[])?;
    drop(stalled);
    rig.wait_serves(&["b11", "b12"])?;

    daemon.kill()?;
    rig.haproxy.wait(&abandoned)?;
    rig.serves(&[])?;
    let state = rig.haproxy.command("show servers state")?;
    fs::write(dir.join("servers.state"), state)?;
    rig.haproxy.reload()?;
    rig.serves(&[])?;
    rig.set_healthy(0, false)?;
    rig.set_healthy(2, true)?;
    daemon.start(&[])?;
    rig.wait_serves(&["b12", "b13"])?;

    daemon.stop()?;
    (rig.haproxy).expect(&[("web/b12", DOWN), ("web/b13", DOWN)])?;
    rig.serves(&[])?;
    guide.finish()
}
