//! Addresses in commands and requests, which take the spellings that a config takes.

use std::fmt;
use std::net::{IpAddr, SocketAddr};
use std::str::FromStr;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::node::Value;
use crate::value;

/// `ADDRESS:PORT`.
pub fn parse_endpoint(text: &str) -> Result<SocketAddr, String> {
    value::endpoint(Value::Text(text.into())).map_err(|fault| fault.to_string())
}

/// One backend, or with no port every backend at an address.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize, JsonSchema)]
#[serde(try_from = "String", into = "String")]
#[schemars(inline)]
pub struct BackendPattern {
    ip: IpAddr,
    port: Option<u16>,
}

impl BackendPattern {
    pub fn ip(self) -> IpAddr {
        self.ip
    }

    pub fn matches(self, address: SocketAddr) -> bool {
        self.ip == address.ip() && self.port.is_none_or(|port| port == address.port())
    }
}

impl FromStr for BackendPattern {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let (ip, port) = match value::ip(Value::Text(text.into())) {
            Ok(ip) => (ip, None),
            Err(_) => parse_endpoint(text).map(|it| (it.ip(), Some(it.port())))?,
        };
        Ok(Self { ip, port })
    }
}

impl TryFrom<String> for BackendPattern {
    type Error = String;

    fn try_from(text: String) -> Result<Self, String> {
        text.parse()
    }
}

impl From<BackendPattern> for String {
    fn from(pattern: BackendPattern) -> Self {
        pattern.to_string()
    }
}

impl fmt::Display for BackendPattern {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.port {
            Some(port) => SocketAddr::new(self.ip, port).fmt(f),
            None => self.ip.fmt(f),
        }
    }
}
