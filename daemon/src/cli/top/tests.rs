//! The screen, drawn on a terminal in memory.

use std::time::{Duration, Instant};

use evpulse_engine::Reason;
use ratatui::Terminal;
use ratatui::backend::TestBackend;
use ratatui::crossterm::event::KeyCode;
use serde_json::json;

use super::feed::Input;
use super::screen::Screen;
use crate::schema::Status;

/// 4,096 backends in 512 pools behind 64 VTEPs. Only the very last one is down.
fn status() -> Status {
    let backend = |number: u32| {
        let up = number != 4095;
        json!({
            "address": format!("198.18.{}.{}:80", number / 256, number % 256),
            "state": if up { "up" } else { "down" }, "reason": if up { "ok" } else { "refused" },
            "selected": up, "drained": false, "weight": 1, "mac": "02:00:00:00:00:11",
            "vteps": [format!("192.0.2.{}", number % 64)],
            "rtt_us": 100 + number % 8, "age_ms": 300, "checks": 9, "transitions": 1,
        })
    };
    let pools = (0..512).map(|pool| {
        json!({
            "name": format!("Pool{pool}"), "tenant": "blue", "serving": "healthy",
            "status": if pool == 511 { "degraded" } else { "online" },
            "backends": Vec::from_iter((pool * 8..pool * 8 + 8).map(backend)),
        })
    });
    Status {
        host: "hv1".into(),
        pools: serde_json::from_value(pools.collect()).unwrap(),
        ..Status::default()
    }
}

fn give(screen: &mut Screen, input: Input) {
    assert!(screen.take(input).is_continue());
}

fn showing(status: Status) -> Screen {
    let mut screen = Screen::new(String::new());
    give(&mut screen, Input::Status(status.into(), Instant::now()));
    screen
}

/// The screen's text, with runs of spaces made one.
fn drawn_at(screen: &mut Screen, width: u16, height: u16) -> String {
    let mut terminal = Terminal::new(TestBackend::new(width, height)).unwrap();
    terminal.draw(|frame| screen.draw(frame, 10_000)).unwrap();
    let cells = terminal.backend().buffer().content.iter();
    let text: String = cells.map(|cell| cell.symbol()).collect();
    Vec::from_iter(text.split(' ').filter(|word| !word.is_empty())).join(" ")
}

#[track_caller]
fn assert_shows(screen: &mut Screen, parts: &[&str]) {
    let text = drawn_at(screen, 120, 32);
    for part in parts {
        assert!(text.contains(part), "no {part:?} in {text}");
    }
}

fn press(screen: &mut Screen, keys: impl IntoIterator<Item = KeyCode>) {
    for key in keys {
        give(screen, Input::Key(key.into()));
    }
}

#[test]
fn the_one_problem_among_thousands_comes_first_in_every_table() {
    assert_shows(
        &mut showing(status()),
        &[
            "evpulse on hv1 4095 up 1 down 0 unknown",
            "MAX ││ Pool511 blue degraded 7/8 103us 106us healthy ││ 192.0.2.63 63/64 107us",
            "MAC ││ 198.18.15.255:80 Pool511 down refused no 192.0.2.63",
            "Backends 1-11 of 4096",
        ],
    );
}

#[test]
fn a_backend_shows_which_check_failed_and_can_be_found_by_that() {
    let mut status = status();
    let backend = &mut status.pools[511].backends[7];
    (backend.reason, backend.detail) = (Reason::Status, Some("HTTP 503".into()));
    backend.failed_check = serde_json::from_value(json!({"number": 2, "type": "http"})).unwrap();
    let screen = &mut showing(status);
    press(screen, "/http".chars().map(KeyCode::Char));
    let row = "Pool511 down status (check 2, http: HTTP 503) no";
    assert_shows(screen, &[row, "Backends 1, filtered"]);
}

#[test]
fn scrolling_moves_the_focused_table_and_stops_at_its_ends() {
    let screen = &mut showing(status());
    assert_shows(screen, &["Backends 1-11 of"]);
    press(screen, [KeyCode::Up, KeyCode::PageDown, KeyCode::Down]);
    assert_shows(screen, &["Backends 13-23 of", "Pools 1-5 of 512"]);
    press(screen, [KeyCode::End, KeyCode::Down]);
    press(screen, [KeyCode::BackTab, KeyCode::Down]);
    assert_shows(screen, &["Backends 4086-4096 of", "VTEPs 2-6 of 64"]);
}

#[test]
fn a_filter_keeps_the_rows_with_all_its_words() {
    let screen = &mut showing(status());
    press(screen, "G/pOOL511 okq".chars().map(KeyCode::Char));
    assert_shows(screen, &["Backends 0, filtered from 4096"]);
    press(screen, [KeyCode::Backspace, KeyCode::Enter]);
    assert_shows(screen, &["Backends 7, filtered", "198.18.15.248:80"]);
    press(screen, [KeyCode::Esc]);
    assert_shows(screen, &["Backends 1-11 of 4096"]);
    assert!(
        screen
            .take(Input::Key(KeyCode::Char('q').into()))
            .is_break()
    );
}

#[test]
fn a_lost_daemon_is_announced_and_its_successor_counts_afresh() {
    let (screen, start) = (&mut Screen::new(String::new()), Instant::now());
    let report = |screen: &mut Screen, instance: &str, probes, seconds| {
        let status = Status {
            instance: instance.into(),
            probes,
            ..Status::default()
        };
        let at = start + Duration::from_secs(seconds);
        give(screen, Input::Status(status.into(), at));
    };
    report(screen, "a", 1000, 0);
    report(screen, "a", 1500, 2);
    give(screen, Input::Lost("no daemon".into()));
    assert_shows(screen, &["250 probes/s", "not current: no daemon"]);
    report(screen, "b", 9000, 3);
    let text = drawn_at(screen, 120, 32);
    assert!(!text.contains("not current") && !text.contains("probes/s"));
}

#[test]
fn the_newest_event_comes_first_and_no_text_steers_the_terminal() {
    let mut status = status();
    let backend = status.pools[511].backends[7].clone();
    status.warnings = vec!["one\u{1b}[2Jtwo".into()];
    let screen = &mut showing(status);
    for event in [
        json!({ "sequence": 1, "time_ms": 1000, "type": "lagged", "missed": 3 }),
        json!({ "sequence": 5, "time_ms": 8000, "type": "backend", "pool": "web", "was": "ok", "backend": backend }),
    ] {
        give(screen, Input::Event(serde_json::from_value(event).unwrap()));
    }
    let newest = "2.0s pool web: 198.18.15.255:80 at 192.0.2.63 is down/refused, not selected \
                  (was up/ok) ││ 9.0s too slow: missed 3";
    assert_shows(screen, &[newest, "one [2Jtwo"]);
}

#[test]
fn any_size_of_terminal_can_be_drawn() {
    let screen = &mut showing(status());
    for (width, height) in [(0, 0), (1, 1), (3, 50), (200, 2), (20, 7)] {
        press(screen, [KeyCode::End]);
        drawn_at(screen, width, height);
    }
    press(screen, [KeyCode::Home]);
    assert!(drawn_at(screen, 80, 24).contains("down refused"));
}

fn with_frontends() -> Screen {
    let sample = include_str!("../../../tests/interface/frontends.json");
    showing(serde_json::from_str(sample).unwrap())
}

#[test]
fn a_drained_host_its_frontends_backups_and_connections_are_shown() {
    assert_shows(
        &mut with_frontends(),
        &[
            "local faults this host is drained",
            "1 of 2 problems: VIP 203.0.113.10 in tenant blue: forwarding is off",
            "STANDBY ││ 203.0.113.53:53/udp dns blue refused drained nobody",
            "203.0.113.10:5432 db blue served drained hv2 hv3,hv4",
            "SELECTED CONNS VTEP",
            "db up ok yes 17",
            "db up ok idle (backup) 0",
        ],
    );
    for (width, height) in [(0, 0), (1, 1), (200, 2), (20, 7)] {
        drawn_at(&mut with_frontends(), width, height);
    }
}

#[test]
fn a_pool_that_refuses_is_told_in_plain_words() {
    let screen = &mut showing(status());
    let problem = "0 of 2 backends are up, so new connections are refused";
    let event = json!({
        "sequence": 1, "time_ms": 1000, "type": "pool", "name": "db", "status": "error",
        "serving": "reject", "shortages": [{"cause": "down", "refuses": true, "problem": problem}],
    });
    give(screen, Input::Event(serde_json::from_value(event).unwrap()));
    assert_shows(screen, &[&format!("pool db is down: {problem}")]);
}
