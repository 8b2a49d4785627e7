//! The `[[ovn]]` sections.

use serde::Serialize;

use super::table::Table;
use super::value;

#[derive(Clone, Debug, PartialEq, Serialize)]
pub struct Ovn {
    pub southbound: String,
    pub zone: String,
    pub tenant: String,
}

pub(super) fn read(top: &mut Table<'_>) -> Vec<Ovn> {
    let reader = top.reader;
    let sections = top.items("ovn").into_iter();
    sections
        .filter_map(|node| reader.table("ovn", node, read_one))
        .collect()
}

fn read_one(table: &mut Table<'_>) -> Option<Ovn> {
    table.require(&["southbound", "zone", "tenant"]);
    let southbound = table.get("southbound", value::label);
    let zone = table.get("zone", value::label);
    let tenant = table.get("tenant", value::name);
    Some(Ovn {
        southbound: southbound?,
        zone: zone?,
        tenant: tenant?,
    })
}
