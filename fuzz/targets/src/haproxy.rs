//! What HAProxy's runtime API answers. An input is the answer to a survey, a NUL, and the answer to
//! the commands that follow from it. Octavia's answers are too simple for a target of their own, so
//! an input may be one of those instead, or HAProxy's statistics.

use std::sync::LazyLock;
use std::time::Duration;

use evpulse::state::objects::Drains;
use evpulse_engine::Time;
use evpulse_engine::output::PoolState;
use evpulse_outputs::haproxy::runtime::{refused, servers};
use evpulse_outputs::haproxy::sessions;
use evpulse_outputs::haproxy::steering::Steering;
use evpulse_outputs::octavia::agent;

use crate::config::{run, small};

static STATES: LazyLock<Vec<PoolState>> = LazyLock::new(|| run(small(), &Drains::new(), &[]));

pub fn replies(input: &[u8]) -> bool {
    let text = String::from_utf8_lossy(input);
    let (survey, answer) = text.split_once('\0').unwrap_or((&text, ""));
    let Ok(servers) = servers(survey) else {
        return agent::read(input).is_ok() || sessions::read(&text).is_ok();
    };
    let mut steering = Steering::default();
    let later = Time::ZERO + Duration::from_secs(3600);
    STATES
        .iter()
        .for_each(|it| steering.follow(&it.pool.name, Some(it), later));
    let mut changes = steering.plan(&servers).changes;
    steering.remove_all();
    changes.extend(steering.plan(&servers).changes);
    // Names go back to an administrator's socket, where they must not start another command.
    for change in &changes {
        let name = change.server.strip_prefix("web/").expect("of the pool");
        let harmless = |c: char| c.is_ascii_graphic() && !";\\/<".contains(c);
        assert!(name.chars().all(harmless), "{name:?}");
    }
    !changes.is_empty() && refused(&changes, answer).is_ok()
}
