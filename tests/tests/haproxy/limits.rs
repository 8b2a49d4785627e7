//! What HAProxy does with the connections that evpulse cannot steer: attempts that are under way, and
//! those of a worker from before a reload.

use std::fs;

use anyhow::{Result, ensure};
use evpulse_lab::{Connection, Daemon, Family, WAIT_TIMEOUT, config, wait_for, wait_until};
use evpulse_tests::{relocate, repository};

use crate::Rig;

impl Rig {
    /// Starts HAProxy on the shipped config as `edit` changes it, and evpulse beside it.
    fn start_shipped(&mut self, edit: impl FnOnce(String) -> String) -> Result<Daemon> {
        let dir = self.haproxy.dir();
        let places = [
            ("/run/haproxy", &*dir),
            ("/usr/share/doc/evpulse", &repository("")),
        ];
        let shipped = fs::read_to_string(repository("packaging/haproxy/haproxy.cfg"))?;
        let shipped = edit(relocate(&shipped, &places)?);
        fs::write(self.haproxy.config_path(), shipped)?;
        let families = [Family::V4, Family::V4, Family::V6];
        let backends = self.backends.iter().zip(families);
        let backends: Vec<_> = backends.map(|(it, of)| it.address(of, 80)).collect();
        let socket = self.haproxy.socket();
        let daemon = self.lab.host(1).start_daemon(&format!(
            "{}check = {{ port = 81, interval = '200ms', fall = 5, max_age = '1m' }}
             [http]\nlisten = '127.0.0.1:9750'\n[output.haproxy]\nsocket = {socket:?}\n",
            config("web", &backends)
        ))?;
        self.haproxy.start()?;
        self.wait_serves(&["b11", "b12", "b13"])?;
        Ok(daemon)
    }

    fn connection_to(&self, name: &str) -> Result<Connection> {
        wait_for(&format!("a connection to {name}"), WAIT_TIMEOUT, || {
            let mut connection = self.client.open(self.frontend())?;
            ensure!(connection.request()? == name);
            Ok(connection)
        })
    }
}

#[test]
fn the_shipped_config_takes_an_unanswered_attempt_to_another_server() -> Result<()> {
    let mut rig = Rig::new()?;
    let _daemon = rig.start_shipped(|config| config)?;
    // Their checks go on passing, as they do until evpulse has noticed.
    rig.backends[0].filter(80)?;
    rig.backends[2].filter(80)?;
    let answers = rig.client.requests(rig.frontend(), 3)?;
    assert!(answers.keys().eq(["b12"]), "{answers:?}");
    Ok(())
}

/// A connection to the first server, made before a reload. Its worker lives on for it.
fn connection_of_an_old_worker(rig: &Rig) -> Result<Connection> {
    let connection = rig.connection_to("b11")?;
    rig.haproxy.start_new_worker()?;
    Ok(connection)
}

#[test]
fn an_old_workers_connection_outlasts_its_server() -> Result<()> {
    let mut rig = Rig::new()?;
    let _daemon = rig.start_shipped(|config| {
        let with_shutdown = "balance roundrobin\ndefault-server on-marked-down shutdown-sessions";
        config.replace("balance roundrobin", with_shutdown)
    })?;
    let mut old = connection_of_an_old_worker(&rig)?;
    // For a moment both workers listen.
    wait_until("the old worker to stop listening", WAIT_TIMEOUT, || {
        let listeners = rig.lab.host(1).netns().run("ss -Hltnp sport = :80")?;
        Ok(listeners.matches("pid=").count() == 1)
    })?;
    let mut new = rig.connection_to("b11")?;
    rig.set_healthy(0, false)?;
    wait_until("the new worker's to end", WAIT_TIMEOUT, || {
        Ok(new.request().is_err())
    })?;
    rig.haproxy.command("shutdown sessions server web/b11")?;
    assert_eq!(old.request()?, "b11");
    Ok(())
}

#[test]
fn hard_stop_after_ends_an_old_workers_connection() -> Result<()> {
    let mut rig = Rig::new()?;
    let _daemon =
        rig.start_shipped(|it| it.replace("\nglobal\n", "\nglobal\nhard-stop-after 1s\n"))?;
    let mut old = connection_of_an_old_worker(&rig)?;
    wait_until("it to end", WAIT_TIMEOUT, || Ok(old.request().is_err()))
}
