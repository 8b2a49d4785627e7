use std::io::Write;
use std::os::unix::net::UnixListener;
use std::sync::{Arc, mpsc};
use std::time::Duration;

use evpulse_engine::PoolOffer;
use evpulse_engine::output::WriterRole;

use super::*;
use crate::ovn::row::{OFFLINE, ONLINE};
use crate::ovn::testing::{balancer, monitor, section};
use crate::testing::real_clock;

/// What a session has done.
#[derive(Debug)]
enum Event {
    Offered(usize),
    /// The status of each update of a transaction.
    Wrote(Vec<Value>),
}

/// A leader that has `initial` rows, and sends `update` once the client has a lock.
fn serve(
    listener: &UnixListener,
    initial: &Value,
    update: &Value,
    events: &mpsc::Sender<Event>,
) -> Result<()> {
    let mut stream = listener.accept()?.0;
    let requests = std::io::BufReader::new(stream.try_clone()?);
    for request in serde_json::Deserializer::from_reader(requests).into_iter::<Value>() {
        let request = request?;
        let result = match (request["method"].as_str(), &request["params"]) {
            (Some("monitor_cond"), params) if params[0] == SOUTHBOUND => initial.clone(),
            (Some("monitor_cond"), _) => {
                json!({"Database": {"d": {"initial": {"connected": true, "leader": true}}}})
            }
            (Some("get_schema"), _) => json!({"tables": {MONITORS: {"columns": {"remote": {}}}}}),
            (Some("transact"), Value::Array(params)) => {
                let statuses = params[3..].iter().map(|it| it["row"]["status"].clone());
                events.send(Event::Wrote(statuses.collect()))?;
                json!([])
            }
            _ => json!({"locked": true}),
        };
        stream.write_all(
            json!({"id": request["id"], "result": result})
                .to_string()
                .as_bytes(),
        )?;
        if request["method"] == "steal" {
            let update = json!({"method": "update2", "params": [SOUTHBOUND, update]});
            stream.write_all(update.to_string().as_bytes())?;
        }
    }
    Ok(())
}

/// Runs a session with such a server until it has sent a transaction, and gives its error too.
async fn run(
    sections: &[Ovn],
    initial: Value,
    update: Value,
) -> Result<(Vec<Event>, Option<String>)> {
    let folder = tempfile::tempdir()?;
    let path = folder.path().join("sb.sock");
    let (listener, (sender, events)) = (UnixListener::bind(&path)?, mpsc::channel());
    let offered = sender.clone();
    std::thread::spawn(move || serve(&listener, &initial, &update, &sender));
    let importer = move |offers: Vec<PoolOffer>| drop(offered.send(Event::Offered(offers.len())));
    let zone_pools = ZonePools::new(Arc::new(importer), Vec::new());
    let (remote, side, exchange) = (
        Remote::Unix(path),
        SideConnections::default(),
        LinkExchange::default(),
    );
    let mut selections = Selections {
        role: WriterRole::Alone,
        ..Selections::default()
    };
    let mut session = Session::open(&remote, sections, &side, real_clock).await?;
    let mut seen = Vec::new();
    let written = async {
        while !seen.iter().any(|it| matches!(it, Event::Wrote(_))) {
            exchange.report.posted().await;
            seen.extend(events.try_iter());
        }
    };
    tokio::select! {
        Err(error) = session.run(&zone_pools, &exchange, &mut selections) => return Err(error),
        written = tokio::time::timeout(Duration::from_secs(60), written) => written?,
    }
    Ok((seen, session.error()))
}

#[tokio::test]
async fn a_zone_past_a_limit_is_left_as_it_is_and_stops_no_other() -> Result<()> {
    let sections = ["large", "small"].map(|zone| Ovn {
        name: zone.into(),
        zone: zone.into(),
        ..section("")
    });
    let row = |number: usize| {
        let zone = if number == 0 { "small" } else { "large" };
        (
            number.to_string(),
            json!({"initial": monitor(1, "fabric", &[["az-name", zone]])}),
        )
    };
    let vips = (1..=1024).map(|port| json!([format!("203.0.113.1:{port}"), "198.18.0.1:80"]));
    let initial = json!({
        MONITORS: Value::from_iter((0..=1025).map(row)),
        "Load_Balancer": {"lb": {"initial": {"vips": ["map", Value::from_iter(vips)]}}},
    });
    let (events, error) = run(&sections, initial, json!({})).await?;
    let is_small_zones = |it: &Event| matches!(it, Event::Wrote(statuses) if statuses.len() == 1);
    assert!(
        matches!(events[0], Event::Offered(1024)) && events[1..].iter().all(is_small_zones),
        "{events:?}"
    );
    assert!(
        error
            .unwrap()
            .ends_with("zone \"large\": its pools have over 1048576 backends")
    );
    Ok(())
}

#[tokio::test]
async fn a_row_that_is_born_offline_is_written_before_its_pool_is_offered() -> Result<()> {
    let mut row = monitor(1, "fabric", &[]);
    row["status"] = json!(OFFLINE);
    let initial = json!({"Load_Balancer": {"lb": {"initial": balancer("web", 1, &[1])}}});
    let update = json!({MONITORS: {"a": {"insert": row}}});
    let (events, _) = run(&[section("")], initial, update).await?;
    assert!(
        matches!(&events[..], [Event::Wrote(it), ..] if *it == [ONLINE]),
        "{events:?}"
    );
    Ok(())
}

#[tokio::test]
async fn rows_with_long_options_are_written_in_smaller_batches() -> Result<()> {
    let long = "x".repeat(1 << 20);
    let row = |host: u8| {
        (
            host.to_string(),
            json!({"initial": monitor(host, "fabric", &[["note", &long]])}),
        )
    };
    let initial = json!({MONITORS: Value::from_iter((1..=9).map(row))});
    let (events, _) = run(&[section("")], initial, json!({})).await?;
    assert!(
        matches!(&events[1], Event::Wrote(it) if it.len() == 8),
        "{events:?}"
    );
    Ok(())
}
