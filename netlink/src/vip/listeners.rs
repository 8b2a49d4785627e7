//! The host's listening TCP sockets.

use std::net::SocketAddr;

use crate::error::{Context, Result};
use crate::wire::{ListeningSocket, TableReader};

pub struct Listeners(Vec<ListeningSocket>);

impl Listeners {
    pub fn read() -> Result<Self> {
        let sockets = TableReader::listening_sockets();
        sockets.map(Self).to(|| "list the listening sockets".into())
    }

    /// For each socket that would accept on `address`, the index of the device that it is bound to.
    pub fn on(&self, address: SocketAddr) -> impl Iterator<Item = Option<u32>> {
        let accepts = move |it: &&ListeningSocket| {
            let ip = it.address.ip().to_canonical();
            let is_wildcard = ip.is_unspecified()
                && (ip.is_ipv4() == address.is_ipv4() || (ip.is_ipv6() && !it.is_ipv6_only));
            it.address.port() == address.port() && (ip == address.ip() || is_wildcard)
        };
        self.0.iter().filter(accepts).map(|it| it.device)
    }
}
