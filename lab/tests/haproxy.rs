//! The lab's HAProxy does what its functions say.

use std::fs;

use anyhow::Result;
use evpulse_lab::Lab;
use evpulse_lab::haproxy::Haproxy;

#[test]
fn a_reload_straight_after_a_start_or_another_reload_is_not_lost() -> Result<()> {
    let lab = Lab::simulated()?;
    let mut haproxy = Haproxy::new(lab.host(1).netns())?;
    let socket = haproxy.socket();
    let config = format!("global\nstats socket {socket:?} level admin\nfrontend web\nbind :80\n");
    fs::write(haproxy.config_path(), config)?;
    haproxy.start()?;
    let mut workers: Vec<_> = (0..8)
        .map(|_| haproxy.start_new_worker())
        .collect::<Result<_>>()?;
    workers.dedup();
    assert_eq!(workers.len(), 8);
    Ok(())
}
