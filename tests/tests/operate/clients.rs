//! Clients that are too many, or that leave.

use std::io::Read;
use std::net::Shutdown;

use anyhow::Result;
use evpulse_lab::{Lab, WAIT_TIMEOUT, config, wait_for, wait_until};
use evpulse_tests::{FrozenThread, named_thread};

use crate::api::{self, call, get, refused};
use crate::{UNCHECKED, address};

#[test]
fn readers_of_events_are_limited_and_large_answers_give_way() -> Result<()> {
    let lab = Lab::simulated()?;
    let many: Vec<_> = (1..=2500).map(|port| address(11, port)).collect();
    let pools = config("web", &many) + UNCHECKED;
    let daemon = &lab.host(1).start_daemon(&pools)?;
    // The lab must not need a large answer to see that the daemon is up.
    assert_eq!(named_thread(daemon, "answers")?, None);
    let readers = (0..8).map(|_| {
        let mut reader = api::open(daemon, "GET /v1/events", "")?;
        // The daemon disconnects a reader that leaves its snapshot unread for 30 s.
        reader.line()?;
        Ok(reader)
    });
    let mut readers = readers.collect::<Result<Vec<_>>>()?;
    assert!(readers.iter().all(|reader| reader.code == 200));
    refused(daemon, "GET /v1/events", "", 429, "8 clients")?;
    readers.pop();
    wait_for("a free place", WAIT_TIMEOUT, || get(daemon, "/v1/events"))?;

    let (_, dir) = named_thread(daemon, "answers")?.unwrap();
    let writer = std::fs::read_to_string(dir.join("stat"))?;
    assert_eq!(writer.split(' ').nth(18), Some("15"), "{writer}");
    Ok(())
}

#[test]
fn a_queued_write_is_skipped_once_its_client_has_gone() -> Result<()> {
    let lab = Lab::simulated()?;
    let pools = config("web", &[address(11, 80)]) + UNCHECKED;
    let daemon = &lab.host(1).start_daemon(&pools)?;
    let editor = FrozenThread::new(daemon, "editor")?;
    let mut leaver = api::begin(daemon, "POST /v1/drain?backend=198.18.0.11")?;
    // The API has one thread, so a later request's answer shows that it has seen what came before.
    get(daemon, "/v1/status")?;
    // A request can overtake a close, so wait until the daemon has closed its end too.
    leaver.shutdown(Shutdown::Write)?;
    leaver.set_read_timeout(Some(WAIT_TIMEOUT))?;
    assert_eq!(leaver.read(&mut [0])?, 0);
    get(daemon, "/v1/status")?;
    drop(editor);
    wait_until("the skip", WAIT_TIMEOUT, || {
        Ok(daemon.log().contains("skipped"))
    })?;
    let undone = call(daemon, "POST /v1/undrain?backend=198.18.0.11", "", 200)?;
    assert_eq!(undone["changes"][0]["action"], "unchanged");
    Ok(())
}

#[test]
fn keywords_in_a_query_take_any_letter_case() -> Result<()> {
    let lab = Lab::simulated()?;
    let pools = config("web", &[address(11, 80)]) + UNCHECKED;
    let daemon = &lab.host(1).start_daemon(&pools)?;
    for (state, pools) in [("DOWN", 0), ("Unknown", 1)] {
        let status = get(daemon, &format!("/v1/status?state={state}"))?;
        assert_eq!(status["pools"].as_array().map(Vec::len), Some(pools));
    }
    let scrape = api::open(daemon, "GET /metrics?detail=Pool", "")?.text()?;
    assert!(scrape.contains("evpulse_pool_selected"), "{scrape}");
    Ok(())
}
