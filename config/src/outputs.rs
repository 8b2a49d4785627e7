//! The `[output]` sections.

use std::path::PathBuf;
use std::time::Duration;

use serde::Serialize;

use crate::error::{Fault, quoted};
use crate::limits::MAX_SOCKET_BYTES;
use crate::table::Table;
use crate::{duration, value};

const HAPROXY_SOCKET: &str = "/run/haproxy/admin.sock";
const OCTAVIA_SOCKET: &str = "/var/run/octavia/status.sock";
const DEFAULT_RESEND: Duration = Duration::from_secs(60);
const MIN_RESEND: Duration = Duration::from_secs(1);
const MAX_RESEND: Duration = Duration::from_secs(24 * 3600);

#[derive(Clone, Debug, Default, PartialEq, Serialize)]
pub struct Outputs {
    #[serde(skip_serializing_if = "Option::is_none")]
    pub nftables: Option<Nftables>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub haproxy: Option<Haproxy>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub octavia: Option<Octavia>,
}

#[derive(Clone, Debug, PartialEq, Serialize)]
pub struct Nftables {
    pub masquerade: bool,
}

#[derive(Clone, Debug, PartialEq, Serialize)]
pub struct Haproxy {
    pub socket: PathBuf,
}

#[derive(Clone, Debug, PartialEq, Serialize)]
pub struct Octavia {
    pub socket: PathBuf,
    /// How often a status that has not changed is sent again.
    #[serde(with = "duration")]
    pub resend: Duration,
}

pub(crate) fn read(table: &mut Table<'_>) -> Option<Outputs> {
    Some(Outputs {
        nftables: table.table("nftables", read_nftables),
        haproxy: table.table("haproxy", read_haproxy),
        octavia: table.table("octavia", read_octavia),
    })
}

fn read_nftables(table: &mut Table<'_>) -> Option<Nftables> {
    Some(Nftables {
        masquerade: table.get("masquerade", value::flag).unwrap_or(true),
    })
}

fn read_haproxy(table: &mut Table<'_>) -> Option<Haproxy> {
    let socket = read_socket(table, HAPROXY_SOCKET);
    Some(Haproxy { socket })
}

fn read_octavia(table: &mut Table<'_>) -> Option<Octavia> {
    let socket = read_socket(table, OCTAVIA_SOCKET);
    let resend = table.get("resend", duration::within(MIN_RESEND..=MAX_RESEND));
    let resend = resend.unwrap_or(DEFAULT_RESEND);
    Some(Octavia { socket, resend })
}

fn read_socket(table: &mut Table<'_>, default: &str) -> PathBuf {
    let socket = table.get("socket", |value| {
        let text = value::label(value)?;
        // HAProxy and OVN spell a Unix socket in these ways.
        let bare = text.strip_prefix("unix@").or(text.strip_prefix("unix:"));
        let path = bare.unwrap_or(&text);
        let cause = if !path.starts_with('/') {
            "is not the absolute path of a Unix socket".to_owned()
        } else if path.len() > MAX_SOCKET_BYTES {
            format!("is longer than the {MAX_SOCKET_BYTES} bytes that a socket's path may have")
        } else {
            return Ok(PathBuf::from(path));
        };
        Err(Fault::new(format!("{} {cause}", quoted(&text)))
            .help(format!("write it like \"{default}\"")))
    });
    socket.unwrap_or_else(|| default.into())
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{Document, Draft};

    fn outputs(text: &str) -> Result<Outputs, String> {
        let document = Document::new("test", text.into()).unwrap();
        let config = Draft::config_of(&document).map_err(|errors| errors.to_string())?;
        Ok(config.host.outputs.clone())
    }

    #[test]
    fn a_socket_has_a_default_and_may_be_spelled_as_its_owner_does() {
        let read = outputs("[output.octavia]\n[output.haproxy]\nsocket = 'unix@/a'").unwrap();
        assert_eq!(read.haproxy.unwrap().socket, PathBuf::from("/a"));
        let (socket, resend) = (OCTAVIA_SOCKET.into(), DEFAULT_RESEND);
        assert_eq!(read.octavia, Some(Octavia { socket, resend }));
    }

    #[test]
    fn a_socket_that_cannot_be_opened_and_a_flood_of_repeats_are_refused() {
        let long = format!("haproxy.socket = '/{}'", "a".repeat(MAX_SOCKET_BYTES));
        for (key, cause) in [
            ("haproxy.socket = '127.0.0.1:9999'", "not the absolute path"),
            ("octavia.socket = 'status.sock'", "not the absolute path"),
            ("octavia.socket = ''", "not the absolute path"),
            (&long, "longer than the 107 bytes"),
            ("octavia.resend = '10ms'", "not from 1s"),
        ] {
            let error = outputs(&format!("output.{key}")).unwrap_err();
            assert!(error.contains(cause), "{key} gave {error}");
        }
    }
}
