//! How many sessions each of HAProxy's servers has, from its statistics.

use std::net::SocketAddr;
use std::path::Path;

use anyhow::{Context, Result};
use evpulse_engine::excerpt;

use super::runtime::exchange;

#[derive(Debug, PartialEq, Eq)]
pub struct ServerSessions<'a> {
    pub backend: &'a str,
    /// The port is 0 if it takes the one that the client connected to.
    pub address: SocketAddr,
    pub open: u32,
}

/// Asks for the rows of all servers (type 4). [`read`] reads the answer.
pub fn ask(socket: &Path) -> Result<String> {
    exchange(socket, "show stat -1 4 -1")
}

/// The servers that have an IP address.
pub fn read(answer: &str) -> Result<Vec<ServerSessions<'_>>> {
    let table = answer.strip_prefix("# ");
    let table = table.with_context(|| format!("it answered {:?}", excerpt(answer)))?;
    let table = table.strip_suffix("\n\n");
    let mut lines = table.context("HAProxy's answer was cut short")?.lines();
    let header = lines.next().unwrap_or_default();
    let place = |column| {
        let found = fields(header).position(|name| name == column);
        found.with_context(|| format!("HAProxy's statistics have no {column}"))
    };
    let places = [place("pxname")?, place("scur")?, place("addr")?];
    let mut servers = Vec::new();
    for line in lines {
        let unreadable = || format!("cannot read {:?}", excerpt(line));
        let [backend, open, address] = places.map(|place| fields(line).nth(place));
        let (backend, address) = backend.zip(address).with_context(unreadable)?;
        let open = open.and_then(|it| it.parse().ok());
        let open = open.with_context(unreadable)?;
        servers.extend(address.parse().map(|it: SocketAddr| ServerSessions {
            backend,
            address: SocketAddr::new(it.ip().to_canonical(), it.port()),
            open,
        }));
    }
    Ok(servers)
}

/// The description of a check is in quotes if it has a comma.
fn fields(line: &str) -> impl Iterator<Item = &str> {
    let mut is_quoted = false;
    line.split(move |character| {
        is_quoted ^= character == '"';
        character == ',' && !is_quoted
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    const HEADER: &str = "# pxname,svname,scur,last_chk,addr,\n";

    #[test]
    fn servers_with_an_address_are_read_past_quoted_commas() {
        let rows = "web,a,3,\"no, \"\"sir\"\"\",198.18.0.11:80,\nweb,b,1,,unix,\n\
                    web,c,0,,[::ffff:198.18.0.12]:0,\n";
        let answer = format!("{HEADER}{rows}\n");
        let servers = read(&answer).unwrap().into_iter();
        let servers: Vec<_> = servers
            .map(|it| (it.address.to_string(), it.open))
            .collect();
        let wanted = [("198.18.0.11:80".into(), 3), ("198.18.0.12:0".into(), 0)];
        assert_eq!(servers, wanted);
    }

    #[test]
    fn an_answer_that_cannot_be_trusted_is_an_error_and_not_zero() {
        for (answer, cause) in [
            (String::new(), "it answered \"\""),
            ("Unknown command\n\n".into(), "Unknown command"),
            (format!("{HEADER}web,a,3,,198.18.0.11:80,\n"), "cut short"),
            (format!("{HEADER}web,a,3\n\n"), "cannot read"),
            (
                format!("{HEADER}web,a,,,198.18.0.11:80,\n\n"),
                "cannot read",
            ),
            (HEADER.replace("scur", "x") + "\n", "have no scur"),
        ] {
            let error = read(&answer).unwrap_err().to_string();
            assert!(error.contains(cause), "{answer:?} gave {error}");
        }
    }
}
