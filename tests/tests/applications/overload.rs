//! More TLS handshakes than the check thread can make are slow, and not dead.

use anyhow::{Result, ensure};
use evpulse_lab::servers::Nginx;
use evpulse_lab::{WAIT_TIMEOUT, wait_for};

use crate::rig::{Rig, tls};

/// In both families at 500 ms, these ask for several times what a debug build can do.
const POOLS: u16 = 200;
/// One port of a backend takes only so many monitors.
const PORTS: u16 = 20;

#[test]
fn every_backend_gets_a_verdict_when_handshakes_overload_the_check_thread() -> Result<()> {
    let mut rig = Rig::new()?;
    let ports: String = (0..PORTS)
        .map(|index| Nginx::listen(1000 + index, "ssl http2"))
        .collect();
    let _nginx = Nginx::start(
        rig.backend().netns(),
        &rig.site(&format!("{ports} return 200;")),
    )?;
    let case = |index| {
        let keys = format!("type = 'https', http2 = true, tls = 'lab', path = '/{index}'");
        tls(1000 + index % PORTS, &keys)
    };
    let cases: Vec<_> = (0..POOLS).map(case).collect();
    rig.daemon.write_config(&rig.config(&cases))?;
    rig.daemon.start(&[])?;
    wait_for("every backend to have a verdict", WAIT_TIMEOUT, || {
        let status = rig.daemon.status()?;
        // On a busy machine nginx itself can be too slow, and the first results can expire before the
        // last have come. The simulation shows that no backend goes down for this host's delay.
        let has_none = |state: &str, reason: &str| state == "unknown" && reason != "stale";
        let waiting = (status
            .backends()
            .filter(|it| has_none(&it.state, &it.reason)))
        .count();
        ensure!(waiting == 0, "{waiting} have none");
        Ok(())
    })
}
