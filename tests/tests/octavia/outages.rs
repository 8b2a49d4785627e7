//! Octavia's database comes right again, whichever side has failed.

use std::time::Duration;

use anyhow::Result;
use evpulse_lab::octavia::Octavia;
use evpulse_lab::{Daemon, Family, Lab, VNI, holds_for, tenant_config};
use serde_json::json;

use crate::{DEGRADED, ERROR, NO_MONITOR, ONLINE, WEB, api, put, quick, wait_says};

/// Keeps every change of a status in the table `history`.
const HISTORY: &str = "
    CREATE TABLE history (change TEXT);
    CREATE TRIGGER of_members AFTER UPDATE ON member WHEN old.operating_status != new.operating_status
    BEGIN INSERT INTO history VALUES (new.id || ' ' || new.operating_status); END;
    CREATE TRIGGER of_pools AFTER UPDATE ON pool WHEN old.operating_status != new.operating_status
    BEGIN INSERT INTO history VALUES (new.id || ' ' || new.operating_status); END;";

#[test]
fn octavia_is_brought_back_after_its_outages_and_ours() -> Result<()> {
    let lab = Lab::simulated()?;
    let netns = lab.host(1).netns();
    let (b11, _) = (lab.add_backend(2, 11)?, lab.add_backend(3, 12)?);
    let a11 = b11.address(Family::V4, 80);
    let mut octavia = Octavia::new(netns)?;
    WEB.create(&octavia)?;
    let tenant = tenant_config("blue", VNI);
    let config = format!("{}{tenant}", octavia.output_config());
    let eager = format!("{}resend = '1s'\n{tenant}", octavia.output_config());
    let mut daemon = Daemon::new(netns, &config)?;
    daemon.start(&["--retain"])?;
    let mut web = WEB.pool("web", "blue");
    web["check"] = quick();
    put(&daemon, "pools", &web)?;
    let healthy = WEB.statuses([ONLINE; 2], ONLINE);
    let degraded = WEB.statuses([ERROR, ONLINE], DEGRADED);
    octavia.wait(&healthy)?;

    // The agent is dead, then frozen, and then its database fails.
    octavia.kill()?;
    b11.stop(a11)?;
    wait_says(&daemon, "outputs", "Connection refused", true)?;
    octavia.start()?;
    octavia.wait(&degraded)?;
    octavia.pause(true)?;
    b11.listen(a11)?;
    wait_says(&daemon, "outputs", "no answer came", true)?;
    daemon.wait_backend(a11, "up", "ok")?;
    octavia.pause(false)?;
    octavia.wait(&healthy)?;
    octavia.sql("ALTER TABLE pool RENAME COLUMN updated_at TO mislaid")?;
    b11.stop(a11)?;
    wait_says(&daemon, "outputs", "no such column", true)?;
    octavia.sql("ALTER TABLE pool RENAME COLUMN mislaid TO updated_at")?;
    octavia.wait(&degraded)?;
    wait_says(&daemon, "outputs", "octavia.sock", false)?;

    // Another writer's status does not stand.
    daemon.reload(&eager)?;
    octavia.set_status("m11", ONLINE)?;
    octavia.set_status("lb", ONLINE)?;
    octavia.wait(&degraded)?;

    // Neither a planned restart nor a crash shows in Octavia.
    octavia.sql(HISTORY)?;
    for (end, args) in [
        (Daemon::stop as fn(&mut _) -> _, &["--retain"][..]),
        (Daemon::kill, &[]),
    ] {
        end(&mut daemon)?;
        octavia.set_status("lb", "OFFLINE")?;
        daemon.start(args)?;
        octavia.wait(&degraded)?;
    }
    assert_eq!(octavia.sql("SELECT * FROM history")?, "");

    // A stop leaves nothing ONLINE.
    daemon.stop()?;
    octavia.expect(&WEB.statuses([ERROR; 2], ERROR))?;
    assert_eq!(
        octavia.sql("SELECT * FROM history")?,
        "m12 ERROR\npool ERROR\n"
    );
    daemon.write_config(&config)?;
    daemon.start(&[])?;
    octavia.wait(&degraded)?;

    // Several requests' worth of members, and a listener that Octavia refuses before their parent.
    let ids: Vec<_> = (1..=250).map(|number| format!("big{number}")).collect();
    let ids: Vec<_> = ids.iter().map(String::as_str).collect();
    octavia.add("big-lb", "big-listener", "big-pool", &ids)?;
    let backend = |(port, id)| json!({ "address": format!("198.18.0.13:{port}"), "labels": { "octavia_member": id } });
    let mut big = WEB.pool("big", "blue");
    big["backends"] = (1..).zip(&ids).map(backend).collect();
    big["labels"] = json!({ "octavia_listener": "mistyped", "octavia_loadbalancer": "big-lb" });
    put(&daemon, "pools", &big)?;
    let members = ids.iter().map(|&id| (id, NO_MONITOR));
    octavia.wait(&Vec::from_iter(members.chain([("big-lb", ONLINE)])))?;
    wait_says(&daemon, "warnings", "no listener mistyped", true)?;
    api(&daemon, "DELETE", "/v1/pools/big", None)?;
    wait_says(&daemon, "warnings", "mistyped", false)?;

    // Without the output, no verdict is left standing, and no more is written.
    daemon.reload(&tenant)?;
    let released = WEB.statuses([NO_MONITOR; 2], ONLINE);
    octavia.wait(&released)?;
    b11.listen(a11)?;
    daemon.wait_backend(a11, "up", "ok")?;
    holds_for("Octavia is left alone", Duration::from_secs(2), || {
        octavia.expect(&released).map(|()| true)
    })
}
