//! The `[fleet]` section.

use serde::Serialize;

use super::table::Table;
use super::value;

#[derive(Clone, Debug, PartialEq, Serialize)]
pub struct Fleet {
    pub etcd: Vec<String>,
}

pub(super) fn read(table: &mut Table<'_>) -> Option<Fleet> {
    table.require(&["etcd"]);
    let etcd = table.set("etcd", value::label).into_iter();
    Some(Fleet {
        etcd: etcd.map(|endpoint| endpoint.value).collect(),
    })
}
