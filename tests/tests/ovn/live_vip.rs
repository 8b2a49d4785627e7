//! Adding a check to a VIP that is in use. With `--nocapture` these print how long it had no backend.

use std::net::SocketAddr;

use anyhow::{Context, Result, ensure};
use evpulse_lab::ovn::Suite;
use evpulse_lab::{Family, Lab, WAIT_TIMEOUT, wait_for};
use serde_json::Value;

use crate::{OFFLINE, ONLINE, config, history, journal, mapping, nbctl, start_ovn};

const ROUNDS: u16 = 21;

/// The insertion of a row.
struct Birth {
    /// Which transaction of the journal it is.
    place: usize,
    uuid: String,
    is_offline: bool,
}

fn birth(journal: &[Value], backend: SocketAddr) -> Result<Birth> {
    let inserted = |(place, record): (usize, &Value)| {
        let mut rows = record["Service_Monitor"].as_object()?.iter();
        let (uuid, row) = rows.find(|it| it.1["port"] == backend.port())?;
        Some(Birth {
            place,
            uuid: uuid.clone(),
            is_offline: row["status"] == OFFLINE,
        })
    };
    journal
        .iter()
        .enumerate()
        .find_map(inserted)
        .context("it has no row")
}

/// The milliseconds from the insertion of the row for `backend` until it was no longer offline, and
/// until northd's next change of the flows. Both are 0 for a row that was not born offline.
fn time_offline(journal: &[Value], backend: SocketAddr) -> Result<[u64; 2]> {
    let Birth {
        place: born,
        uuid,
        is_offline,
    } = birth(journal, backend)?;
    if !is_offline {
        return Ok([0, 0]);
    }
    let mut later = journal[born + 1..].iter();
    let changed = later.find(|it| !it["Service_Monitor"][&uuid]["status"].is_null());
    let restored = later.find(|it| it["Logical_Flow"].is_object());
    let date = |record: Option<&Value>| {
        record
            .and_then(|it| it["_date"].as_u64())
            .context("it is still out")
    };
    let start = date(Some(&journal[born]))?;
    Ok([date(changed)? - start, date(restored)? - start])
}

/// With an `availability_zone`, ovn-ic runs too.
fn add_checks(suite: Suite, availability_zone: Option<&str>) -> Result<()> {
    let lab = Lab::simulated()?;
    let (ovn, _interconnect, keys) = &start_ovn(&lab, suite, availability_zone)?;
    let ports = Vec::from_iter(8000..8000 + ROUNDS);
    let server = lab.backend(2, 12).ports(&ports).start()?;
    let daemon = lab.host(1).start_daemon(&(config(ovn.unix()) + keys))?;
    let mut times = Vec::new();
    for port in ports {
        let (backend, vip) = (
            server.address(Family::V4, port),
            format!("203.0.113.10:{port}"),
        );
        nbctl(
            ovn,
            &format!("lb-add lb{port} {vip} {backend} tcp -- lr-lb-add gateway lb{port}"),
        )?;
        nbctl(
            ovn,
            &format!(
                r#"--id=@check create Load_Balancer_Health_Check vip='"{vip}"' \
               -- set Load_Balancer lb{port} health_check=@check {}"#,
                mapping(backend, "evpn")
            ),
        )?;
        daemon.wait_backend(backend, "up", "ok")?;
        ovn.wait_status(backend, ONLINE)?;
        times.push(wait_for("the flows", WAIT_TIMEOUT, || {
            time_offline(&journal(ovn)?, backend)
        })?);
        let history = history(ovn, backend)?;
        let written = &history[usize::from(birth(&journal(ovn)?, backend)?.is_offline)..];
        ensure!(
            written.iter().all(|it| it == ONLINE),
            "{backend} was {history:?}"
        );
    }
    for (place, what) in ["its row", "its flows"].into_iter().enumerate() {
        times.sort_by_key(|it| it[place]);
        let [median, most] = [times.len() / 2, times.len() - 1].map(|it| times[it][place]);
        println!("the backend was out of {what} for {median} ms, and at most for {most} ms");
    }
    Ok(())
}

#[test]
#[ignore = "needs Debian sid's OVN; `make matrix` runs it"]
fn a_new_check_takes_no_healthy_backend_out() -> Result<()> {
    add_checks(Suite::Sid, None)
}

#[test]
#[ignore = "needs Debian experimental's OVN; `make matrix` runs it"]
fn a_healthy_backend_whose_row_is_born_offline_is_put_back_for_good() -> Result<()> {
    add_checks(Suite::Experimental, None)
}

#[test]
#[ignore = "needs Debian experimental's OVN; `make matrix` runs it"]
fn beside_ovn_ic_such_a_backend_is_put_back_for_good_too() -> Result<()> {
    add_checks(Suite::Experimental, Some("west"))
}
