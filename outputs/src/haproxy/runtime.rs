//! HAProxy's runtime API: a line of commands a connection, and an empty line after each answer.

use std::io::{Read, Write};
use std::net::IpAddr;
use std::path::Path;
use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};

use crate::output::SHOWN_WARNINGS;
use crate::unix::{self, Exchange};
use evpulse_config::limits::MAX_MONITORS;
use evpulse_engine::excerpt;

const EXCHANGE_TIMEOUT: Duration = Duration::from_secs(5);
const MAX_SERVERS: usize = MAX_MONITORS as usize;
/// A server's row takes about 100 bytes.
const MAX_ANSWER_BYTES: usize = 128 * MAX_SERVERS;
const MAX_ROW_BYTES: usize = 4096;
/// A line must fit HAProxy's buffer, which has 16 kB unless it is tuned.
const MAX_LINE_BYTES: usize = 3000;

/// The values of `srv_op_state` in which a server takes new connections: warming up, and running.
const IN_SERVICE: [u8; 2] = [1, 2];
/// The bits of `srv_admin_state` for maintenance: forced, inherited, and for a name with no address.
const MAINTENANCE: u32 = 0x01 | 0x02 | 0x20;
/// In `srv_check_state` and `srv_agent_state`.
const CHECK_ENABLED: u32 = 0x04;

#[derive(Debug, PartialEq, Eq)]
pub struct Server<'a> {
    pub backend: &'a str,
    pub name: &'a str,
    /// `None` for a Unix socket, or a name that is not resolved.
    pub ip: Option<IpAddr>,
    /// 0 if it takes the port that the client connected to.
    pub port: u16,
    pub up: bool,
    pub in_maintenance: bool,
    /// HAProxy sets its health, by a check or an agent.
    pub checked: bool,
}

/// A server's health, which HAProxy keeps apart from the operator's `state`.
#[derive(Debug, PartialEq, Eq)]
pub struct Change {
    /// `BACKEND/SERVER`.
    pub server: String,
    pub up: bool,
}

pub(super) fn exchange(socket: &Path, line: &str) -> Result<String> {
    let mut exchange = Exchange::open(socket, EXCHANGE_TIMEOUT)
        .map_err(|error| unix::unreachable(&error, "HAProxy"))?;
    (exchange.write_all(format!("{line}\n").as_bytes())).context("cannot talk to HAProxy")?;
    read(exchange)
}

fn read(source: impl Read) -> Result<String> {
    let (mut answer, limit) = (Vec::new(), MAX_ANSWER_BYTES >> 20);
    let mut source = source.take(MAX_ANSWER_BYTES as u64 + 1);
    (source.read_to_end(&mut answer)).context("cannot talk to HAProxy")?;
    ensure!(
        answer.len() <= MAX_ANSWER_BYTES,
        "its answer is over {limit} MiB"
    );
    let text = String::from_utf8(answer).ok();
    text.context("its answer is not text; name a `stats socket` of HAProxy's")
}

/// HAProxy allows no other characters in a name, and names go into commands.
fn is_name(text: &str) -> bool {
    (text.bytes()).all(|byte| byte.is_ascii_alphanumeric() || b"-_.:".contains(&byte))
}

/// Asks for the state of all servers. [`servers`] reads the answer.
pub fn survey(socket: &Path) -> Result<String> {
    exchange(socket, "show cli level;show servers state")
}

/// As [`survey`], for the servers of one backend. `None` if HAProxy has no such backend.
pub fn survey_backend(socket: &Path, backend: &str) -> Result<Option<String>> {
    if !is_name(backend) {
        return Ok(None);
    }
    let answer = exchange(
        socket,
        &format!("show cli level;show servers state {backend}"),
    )?;
    Ok(Some(answer).filter(|it| !it.contains("Can't find backend")))
}

pub fn servers(survey: &str) -> Result<Vec<Server<'_>>> {
    let foreign = |text| {
        let said = excerpt(text);
        format!("it answered {said:?}; name a `stats socket` of HAProxy's, not the master's")
    };
    let (level, state) = survey.split_once("\n\n").unwrap_or((survey, ""));
    // With `severity-output`, a message starts with its severity.
    match level.trim().rsplit("]: ").next().unwrap_or_default() {
        "admin" => {}
        level @ ("user" | "operator") => {
            bail!("the socket has level {level}; give its `stats socket` line `level admin`")
        }
        _ => bail!(foreign(survey)),
    }
    let table = state
        .strip_prefix("1\n# ")
        .with_context(|| foreign(state))?;
    let table = table.strip_suffix("\n\n");
    let mut lines = table.context("HAProxy's answer was cut short")?.lines();
    ensure!(
        lines.clone().all(|line| line.len() <= MAX_ROW_BYTES),
        "its answer has a line of over {MAX_ROW_BYTES} bytes"
    );
    let header: Vec<_> = lines.next().unwrap_or_default().split(' ').collect();
    let mut places = [0; COLUMNS.len()];
    for (place, column) in places.iter_mut().zip(COLUMNS) {
        let found = header.iter().position(|name| *name == column);
        *place = found.with_context(|| format!("HAProxy's server state has no {column}"))?;
    }
    let server =
        |line| server(line, places).with_context(|| format!("cannot read {:?}", excerpt(line)));
    let rows = lines.filter(|line| !line.starts_with('#'));
    ensure!(
        rows.clone().count() <= MAX_SERVERS,
        "it has over {MAX_SERVERS} servers"
    );
    rows.map(server).collect()
}

const COLUMNS: [&str; 8] = [
    "be_name",
    "srv_name",
    "srv_addr",
    "srv_port",
    "srv_op_state",
    "srv_admin_state",
    "srv_check_state",
    "srv_agent_state",
];

fn server(line: &str, places: [usize; COLUMNS.len()]) -> Option<Server<'_>> {
    let fields: Vec<_> = line.split(' ').collect();
    let fields = places.map(|place| fields.get(place).copied().unwrap_or_default());
    let [backend, name, ip, port, state, admin, check, agent] = fields;
    let has = |field: &str, bits| Some(field.parse::<u32>().ok()? & bits != 0);
    (is_name(backend) && is_name(name)).then_some(())?;
    Some(Server {
        backend,
        name,
        ip: ip.parse().ok().map(|ip: IpAddr| ip.to_canonical()),
        // A negative offset from the client's port names no port either.
        port: port.parse::<i64>().ok()?.try_into().unwrap_or(0),
        up: IN_SERVICE.contains(&state.parse().ok()?),
        in_maintenance: has(admin, MAINTENANCE)?,
        checked: has(check, CHECK_ENABLED)? || has(agent, CHECK_ENABLED)?,
    })
}

/// Makes the changes in their order, and describes the first few that HAProxy refused.
pub fn apply(socket: &Path, changes: &[Change]) -> Result<Vec<String>> {
    let mut refusals = Vec::new();
    let mut rest = changes;
    while !rest.is_empty() {
        let (mut commands, mut bytes) = (Vec::new(), 0);
        while let Some(change) = rest.get(commands.len()).filter(|_| bytes < MAX_LINE_BYTES) {
            let health = if change.up { "up" } else { "down" };
            let command = format!("set server {} health {health}", change.server);
            bytes += command.len() + 1;
            commands.push(command);
        }
        let (sent, later) = rest.split_at(commands.len());
        refusals.extend(refused(sent, &exchange(socket, &commands.join(";"))?)?);
        refusals.truncate(SHOWN_WARNINGS);
        rest = later;
    }
    Ok(refusals)
}

/// Reads the answer to `changes`. A command that works says nothing.
pub fn refused(changes: &[Change], answer: &str) -> Result<Vec<String>> {
    let (mut lines, mut refusals) = (answer.lines(), Vec::new());
    for Change { server, .. } in changes {
        let first = lines.next().context("HAProxy's answer was cut short")?;
        if !first.is_empty() {
            let said = excerpt(first);
            ensure!(lines.any(str::is_empty), "HAProxy answered {said:?}");
            refusals.push(format!("HAProxy refuses to steer {server}: {said}"));
        }
    }
    Ok(refusals)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_survey_that_cannot_be_trusted_is_an_error_that_says_why() {
        let head = format!("admin\n\n1\n# {}\n", COLUMNS.join(" "));
        let row = "web a 198.18.0.11 80 2 0 0 0\n";
        assert_eq!(servers(&format!("{head}{row}\n")).unwrap().len(), 1);
        assert_eq!(servers(&format!("{head}# a comment\n\n")).unwrap(), []);
        assert_eq!(servers(&format!("{head}\n")).unwrap(), []);
        for (survey, cause) in [
            (String::new(), "it answered \"\""),
            ("HTTP/1.1 400 Bad\r\n".into(), "HTTP/1.1 400 Bad"),
            (head.replace("\n1\n", "\n2\n"), "it answered \"2\""),
            (format!("{head}{row}"), "cut short"),
            (format!("{head}web a\n\n"), "cannot read \"web a\""),
            (format!("{head}web; {}\n", &row[4..]), "cannot read"),
            (head.replace("srv_port", "x") + "\n", "has no srv_port"),
            (
                format!("{head}{}\n\n", "x".repeat(MAX_ROW_BYTES + 1)),
                "a line of over 4096 bytes",
            ),
            (
                format!("{head}{}\n", "x\n".repeat(MAX_SERVERS + 1)),
                "over 1048576 servers",
            ),
        ] {
            let error = servers(&survey).unwrap_err().to_string();
            assert!(error.contains(cause), "{survey:?} gave {error}");
        }
    }

    #[test]
    fn only_maintenance_that_is_in_force_counts() {
        let in_maintenance = |admin: u32| {
            let line = format!("web a 198.18.0.11 80 2 {admin} 0 0");
            let server = server(&line, std::array::from_fn(|place| place));
            server.unwrap().in_maintenance
        };
        assert_eq!([0x01, 0x02, 0x20].map(in_maintenance), [true; 3]);
        // Once disabled in the config; drained, itself or by tracking; named through the socket.
        assert_eq!([0x04, 0x08, 0x10, 0x40].map(in_maintenance), [false; 4]);
    }

    #[test]
    fn each_refusal_is_matched_with_its_server() {
        let change = |name: &str| Change {
            server: name.into(),
            up: true,
        };
        let changes = ["web/a", "web/b", "web/c"].map(change);
        let refusals = refused(&changes, "\nNo such server.\n\n\n").unwrap();
        assert_eq!(
            refusals,
            ["HAProxy refuses to steer web/b: No such server."]
        );
        assert!(refused(&changes, "\n\n").is_err());
    }

    #[test]
    fn an_answer_just_past_the_limit_is_refused() {
        let read = |bytes: usize| read(&vec![0; bytes][..]);
        assert_eq!(read(MAX_ANSWER_BYTES).unwrap().len(), MAX_ANSWER_BYTES);
        let error = read(MAX_ANSWER_BYTES + 1).err().unwrap();
        assert_eq!(error.to_string(), "its answer is over 128 MiB");
    }
}
