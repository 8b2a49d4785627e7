//! Which backends evpulse's nftables table holds, from the kernel's notifications of its changes.
//!
//! It knows no set by name. A backend is in the table while any map has it as an element's value.

use std::collections::HashMap;
use std::net::{Ipv4Addr, SocketAddr};
use std::time::Instant;

use anyhow::{Context, Result};

use super::events::{COMMIT, Event, Events, find};
use crate::{Netns, WAIT_TIMEOUT};

// From linux/netfilter/nfnetlink.h and nf_tables.h.
const NFTABLES_HEADER: usize = 4;
const DELETE_TABLE: u16 = 0xa02;
const DELETE_SET: u16 = 0xa0b;
const NEW_ELEMENTS: u16 = 0xa0c;
const DELETE_ELEMENTS: u16 = 0xa0e;
const TABLE_NAME: &[u16] = &[1];
const SET_NAME: &[u16] = &[2];
const ELEMENT_KEY: &[u16] = &[3, 1, 1, 1];
const ELEMENT_DATA: &[u16] = &[3, 1, 2, 1];

/// The IPv4 backends in the table, each with the number of elements that have it.
#[derive(Default)]
pub struct TableBackends(HashMap<SocketAddr, usize>);

impl TableBackends {
    pub fn contains(&self, backend: SocketAddr) -> bool {
        self.0.contains_key(&backend)
    }

    pub fn count(&self) -> usize {
        self.0.len()
    }

    fn add(&mut self, backend: SocketAddr) {
        *self.0.entry(backend).or_default() += 1;
    }

    fn remove(&mut self, backend: SocketAddr) {
        if let Some(elements @ 2..) = self.0.remove(&backend) {
            self.0.insert(backend, elements - 1);
        }
    }
}

pub struct TableWatch {
    events: Events,
    /// The backend of each key, by the name of its map.
    maps: HashMap<Vec<u8>, HashMap<Vec<u8>, SocketAddr>>,
    backends: TableBackends,
    /// When the last transaction took effect; `None` in the middle of one.
    committed: Option<Instant>,
}

impl TableWatch {
    /// To be called before the table exists.
    pub fn start(netns: &Netns) -> Result<Self> {
        Ok(Self {
            events: Events::of_nftables(netns)?,
            maps: HashMap::new(),
            backends: TableBackends::default(),
            committed: None,
        })
    }

    /// Takes in all that has happened so far.
    pub fn catch_up(&mut self) -> Result<()> {
        for event in self.events.pending()? {
            self.apply(&event);
        }
        Ok(())
    }

    /// When the transaction took effect after which `condition` is true.
    pub fn wait(
        &mut self,
        what: &str,
        condition: impl Fn(&TableBackends) -> bool,
    ) -> Result<Instant> {
        let deadline = Instant::now() + WAIT_TIMEOUT;
        loop {
            if let Some(at) = self.committed
                && condition(&self.backends)
            {
                return Ok(at);
            }
            let count = self.backends.count();
            let failure = || format!("waited for {what}; nftables has {count} backends");
            let event = self.events.next(deadline).with_context(failure)?;
            self.apply(&event);
        }
    }

    fn apply(&mut self, event: &Event) {
        self.committed = (event.kind == COMMIT).then_some(event.at);
        let attributes = event.body.get(NFTABLES_HEADER..).unwrap_or_default();
        if find(attributes, TABLE_NAME) != Some(b"evpulse\0") {
            return;
        }
        let [set, key, data] = [SET_NAME, ELEMENT_KEY, ELEMENT_DATA]
            .map(|it| find(attributes, it).unwrap_or_default());
        let removed = match (event.kind, data) {
            // Each field is padded to four bytes.
            (NEW_ELEMENTS, &[a, b, c, d, high, low, _, _]) => {
                let backend = (Ipv4Addr::new(a, b, c, d), u16::from_be_bytes([high, low])).into();
                self.backends.add(backend);
                let map = self.maps.entry(set.to_vec()).or_default();
                Vec::from_iter(map.insert(key.to_vec(), backend))
            }
            (DELETE_ELEMENTS, _) => {
                Vec::from_iter(self.maps.get_mut(set).and_then(|it| it.remove(key)))
            }
            (DELETE_SET, _) => self
                .maps
                .remove(set)
                .unwrap_or_default()
                .into_values()
                .collect(),
            (DELETE_TABLE, _) => self
                .maps
                .drain()
                .flat_map(|(_, map)| map.into_values())
                .collect(),
            _ => Vec::new(),
        };
        for backend in removed {
            self.backends.remove(backend);
        }
    }
}

/// The table outlasts the daemon, and would keep conntrack on for the measurements that follow.
pub fn delete_table(netns: &Netns) -> Result<()> {
    let script = "add table inet evpulse\ndelete table inet evpulse";
    netns.nft(script).map(drop)
}
