//! Single packets with the source's address or MAC, from a station that holds neither.

use anyhow::{Result, ensure};
use evpulse_lab::{Lab, SOURCE_IPS, SOURCE_MAC};
use evpulse_tests::{DaemonExt, QUICK, Recorder, SEND_MODES, addresses, config_with};

use crate::OPEN;
use crate::frames::announcement;

#[test]
fn a_stray_announcement_withdraws_nothing_and_takes_no_backend_out() -> Result<()> {
    SEND_MODES.into_iter().try_for_each(send_strays)
}

fn send_strays(send_mode: &str) -> Result<()> {
    let lab = Lab::simulated()?;
    // Each hears the stray packets of the station beside it, and sends its replies where they say.
    let (near, far) = (lab.add_backend(1, 11)?, lab.add_backend(2, 12)?);
    let stations = [lab.add_backend(1, 13)?, lab.add_backend(2, 14)?];
    let web = addresses(&[&near, &far], OPEN);
    let daemon = (lab.host(1)).start_daemon(&config_with(send_mode, &web, QUICK))?;
    daemon.wait_all_up()?;
    let mut recorder = Recorder::start(lab.host(1))?;
    for station in &stations {
        let wire = station.netns().wire(&station.interface())?;
        for mac in [station.mac(), SOURCE_MAC] {
            for ip in SOURCE_IPS {
                wire.send(&announcement(mac, ip)?)?;
                let before = daemon.status()?;
                daemon.wait_status("enough checks for a verdict", |status| {
                    let mut pairs = status.backends().zip(before.backends());
                    Ok(pairs.all(|(now, then)| now.checks > then.checks + 10))
                })?;
                daemon.ensure_always_up(&web)?;
            }
        }
    }
    daemon.wait_log(&format!("{} used the source's address", stations[0].mac()))?;
    let changes = recorder.changes(&[&SOURCE_MAC.to_string()])?;
    let withdrawn = changes.iter().any(|it| it.starts_with("Deleted"));
    ensure!(!withdrawn, "{changes:#?}");
    Ok(())
}
