//! The `[output]` sections.

use std::path::PathBuf;

use serde::Serialize;

use super::table::Table;
use super::value;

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
}

pub(super) fn read(table: &mut Table<'_>) -> Option<Outputs> {
    Some(Outputs {
        nftables: table.table("nftables", read_nftables),
        haproxy: table
            .table("haproxy", read_socket)
            .map(|socket| Haproxy { socket }),
        octavia: table
            .table("octavia", read_socket)
            .map(|socket| Octavia { socket }),
    })
}

fn read_nftables(table: &mut Table<'_>) -> Option<Nftables> {
    Some(Nftables {
        masquerade: table.get("masquerade", value::flag).unwrap_or(true),
    })
}

fn read_socket(table: &mut Table<'_>) -> Option<PathBuf> {
    table.require(&["socket"]);
    table.get("socket", value::label).map(PathBuf::from)
}
