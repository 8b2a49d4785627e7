//! A pool with several checks, all of which must pass.

use anyhow::{Result, ensure};
use evpulse_lab::servers::Nginx;
use evpulse_lab::{BackendStatus, pool_config};
use evpulse_tests::QUICK;

use crate::rig::{self, Rig, Verdict, wait_pool};

/// Starts evpulse with the pools `web` and `twin`, which both check port 80 by SYN and then by HTTP.
fn start(rig: &mut Rig, http_timing: &str) -> Result<()> {
    let check = format!("check = [{QUICK}, {{ type = 'http', {http_timing} }}]\n");
    let pools = ["web", "twin"].map(|name| pool_config(name, "blue", &rig.addresses(80)) + &check);
    rig.daemon
        .write_config(&(rig.config(&[]) + &pools.concat()))?;
    rig.daemon.start(&[])?;
    rig.daemon.wait_all_up().map(drop)
}

fn failed_check(backend: &BackendStatus) -> Option<(u8, &str)> {
    let check = backend.failed_check.as_ref();
    check.map(|it| (it.number, it.kind.as_str()))
}

#[test]
fn a_quick_syn_check_finds_a_dead_host_while_the_application_sees_one_request() -> Result<()> {
    let mut rig = Rig::new()?;
    let nginx = Nginx::start(rig.backend().netns(), &rig.site("return 200;"))?;
    start(&mut rig, "interval = '1h', timeout = '30s', rise = 1")?;
    rig.daemon.wait_status("many SYN probes", |status| {
        Ok(status.backends().all(|it| it.checks > 10))
    })?;
    // The two pools share their monitors, one for each family.
    assert_eq!(nginx.requests()?.len(), 2);

    rig.lab.host(2).kill()?;
    for backend in wait_pool(&rig.daemon, "web", Verdict::Down("timeout", ""))? {
        assert_eq!(failed_check(&backend), Some((1, "tcp")));
    }
    rig.lab.host(2).revive()?;
    for backend in wait_pool(&rig.daemon, "web", Verdict::Up)? {
        assert_eq!(failed_check(&backend), None);
    }
    Ok(())
}

#[test]
fn status_and_explain_say_which_check_failed() -> Result<()> {
    let mut rig = Rig::new()?;
    let nginx = Nginx::start(rig.backend().netns(), &rig.site("return 200;"))?;
    start(&mut rig, rig::QUICK)?;
    nginx.set_failing(true)?;
    let backends = wait_pool(&rig.daemon, "web", Verdict::Down("status", "HTTP 503"))?;
    assert_eq!(failed_check(&backends[0]), Some((2, "http")));
    let address = backends[0].address.to_string();
    for args in [&["status", "web"], &["explain", &address]] {
        let said = String::from_utf8(rig.daemon.command(args).output()?.stdout)?;
        ensure!(
            said.contains("HTTP 503") && said.contains("check 2"),
            "{said}"
        );
    }
    nginx.set_failing(false)?;
    rig.daemon.wait_all_up().map(drop)
}
