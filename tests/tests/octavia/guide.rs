//! docs/octavia.md, from top to bottom.

use anyhow::Result;
use evpulse_lab::Lab;
use evpulse_lab::octavia::Octavia;
use evpulse_tests::Guide;

use crate::{Ids, NO_MONITOR, ONLINE};

const IDS: Ids = Ids {
    members: [
        "0c7e1a52-6f0b-4d1e-9a55-3b1f0e8d2c11",
        "5d2b9f40-81c3-47aa-b6e2-7c4a9d1e0f12",
    ],
    parents: [
        "a3f8c6d1-2e47-4b90-8c1d-5e6f7a8b9c01",
        "b71d04e9-93a5-4c26-a0f8-1d2e3f4a5b02",
        "e94c5b38-7d10-4f63-92ab-6c7d8e9f0a03",
    ],
};

#[test]
fn the_octavia_guide_works_and_a_lone_host_is_warned() -> Result<()> {
    let lab = Lab::simulated()?;
    lab.add_backend(2, 11)?;
    lab.add_backend(3, 12)?;
    let host = lab.host(1);
    let octavia = Octavia::new(host.netns())?;
    IDS.create(&octavia)?;
    let socket = octavia.socket();
    let mut guide = Guide::read("octavia.md", &[("/var/run/octavia/status.sock", &socket)])?;

    let daemon = host.start_daemon(&guide.take("toml")?)?;
    guide.run(host.netns(), &daemon)?;
    octavia.wait(&IDS.statuses([ONLINE; 2], ONLINE))?;
    guide.run(host.netns(), &daemon)?;
    octavia.wait(&IDS.statuses([ONLINE, "DRAINING"], ONLINE))?;
    guide.run(host.netns(), &daemon)?;
    octavia.wait(&IDS.statuses([NO_MONITOR; 2], ONLINE))?;

    const WARNING: &str = "octavia never expires a status";
    daemon.wait_log(WARNING)?;
    let mut doctor = daemon.command(&["doctor", "--config"]);
    let report = String::from_utf8(doctor.arg(daemon.config_path()).output()?.stdout)?;
    assert!(report.contains(WARNING), "{report}");
    guide.finish()
}
