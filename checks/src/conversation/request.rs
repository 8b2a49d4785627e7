//! The headers of an HTTP check's request, in any version of HTTP.

use evpulse_engine::HttpCheck;
use http::{HeaderName, HeaderValue};

use super::Unavailable;

pub const USER_AGENT: &str = concat!("evpulse/", env!("CARGO_PKG_VERSION"));

pub struct Header<'a> {
    /// As the check spells it.
    pub name: &'a str,
    pub value: &'a [u8],
}

impl Header<'_> {
    pub fn is(&self, name: &str) -> bool {
        self.name.eq_ignore_ascii_case(name)
    }

    /// Refuses what could end the header or the request early.
    pub fn parse(&self) -> Result<(HeaderName, HeaderValue), Unavailable> {
        let name = HeaderName::try_from(self.name).map_err(|_| Unavailable)?;
        let value = HeaderValue::from_bytes(self.value).map_err(|_| Unavailable)?;
        Ok((name, value))
    }
}

/// Ours, unless the check has one of the same name, and then the check's. A `Host` is among them
/// only if the check names one.
pub fn headers(check: &HttpCheck) -> Vec<Header<'_>> {
    let has_content = matches!(check.method.as_str(), "POST" | "PUT" | "PATCH");
    let ours = [
        ("Host", check.host.as_deref()),
        ("User-Agent", Some(USER_AGENT)),
        ("Accept", Some("*/*")),
        ("Content-Length", has_content.then_some("0")),
        ("Connection", (!check.reuse).then_some("close")),
    ];
    let theirs = check.headers.iter().map(|(name, value)| Header {
        name,
        value: value.expose(),
    });
    (ours.into_iter())
        .filter(|(name, _)| !theirs.clone().any(|header| header.is(name)))
        .filter_map(|(name, value)| {
            let value = value?.as_bytes();
            Some(Header { name, value })
        })
        .chain(theirs.clone())
        .collect()
}
