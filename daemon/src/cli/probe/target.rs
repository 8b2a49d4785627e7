//! What `evpulse probe` is aimed at: an address and port, or a URL.

use std::net::{IpAddr, SocketAddr};

use axum::http::Uri;
use evpulse_config::parse_endpoint;
use evpulse_engine::CheckType;
use serde_json::{Map, Value};

const SCHEMES: [CheckType; 5] = [
    CheckType::Http,
    CheckType::Https,
    CheckType::Grpc,
    CheckType::Tls,
    CheckType::Dns,
];

#[derive(Clone, Debug)]
pub enum Target {
    Endpoint(SocketAddr),
    Url(Url),
}

#[derive(Clone, Debug)]
pub struct Url {
    pub scheme: CheckType,
    ip: IpAddr,
    port: Option<u16>,
    /// The keys of the check that its path and query give.
    pub keys: Map<String, Value>,
}

impl Target {
    pub fn parse(text: &str) -> Result<Self, String> {
        match text.contains("://") {
            true => Url::parse(text.trim()).map(Self::Url),
            false => Ok(Self::Endpoint(parse_endpoint(text)?)),
        }
    }
}

impl Url {
    fn parse(text: &str) -> Result<Self, String> {
        let uri: Uri = text.parse().map_err(|it| format!("it is no URL: {it}"))?;
        let written = uri.scheme_str().unwrap_or_default();
        let scheme = (SCHEMES.into_iter())
            .find(|it| it.word().eq_ignore_ascii_case(written))
            .ok_or("the scheme must be http, https, grpc, tls or dns")?;
        let authority = uri.authority().ok_or("it has no address")?;
        if authority.as_str().contains('@') {
            return Err("it has a user; give --header 'Authorization: ...' instead".into());
        }
        let host = authority.host();
        let ip = host.trim_matches(['[', ']']).parse().map_err(|_| {
            format!(
                "{host} is not an IP address, and evpulse resolves no names; write the backend's \
                 address, and give the name with --host or --server-name"
            )
        })?;
        // `Uri` takes a port that it cannot read for none.
        let port = match authority.as_str() == host {
            true => None,
            false => Some(parse_endpoint(authority.as_str())?.port()),
        };
        let keys = keys(scheme, &uri)?;
        Ok(Self {
            scheme,
            ip,
            port,
            keys,
        })
    }

    pub fn address(&self, uses_tls: bool) -> SocketAddr {
        let usual = match (self.scheme, uses_tls) {
            (CheckType::Dns, false) => 53,
            (CheckType::Dns, true) => 853,
            (CheckType::Http | CheckType::Grpc, false) => 80,
            _ => 443,
        };
        SocketAddr::new(self.ip, self.port.unwrap_or(usual))
    }
}

fn keys(scheme: CheckType, uri: &Uri) -> Result<Map<String, Value>, String> {
    let (path, query) = (uri.path(), uri.query());
    let name = path.trim_matches('/');
    let keys = match (scheme, query) {
        (CheckType::Http | CheckType::Https, None) => vec![("path", path.to_owned())],
        (CheckType::Http | CheckType::Https, Some(query)) => {
            vec![("path", format!("{path}?{query}"))]
        }
        (CheckType::Grpc, None) => vec![("service", name.to_owned())],
        (CheckType::Grpc, Some(_)) => return Err("write grpc://ADDRESS:PORT/SERVICE".into()),
        // RFC 4501 has this form, and asks for an A record by default.
        (CheckType::Dns, _) => {
            let record = match query.map(|it| it.split_once('=')) {
                None if name.is_empty() => "",
                None => "A",
                Some(Some((key, record))) if key.eq_ignore_ascii_case("type") => record,
                Some(_) => return Err("write dns://ADDRESS/NAME?type=RECORD".into()),
            };
            vec![("name", name.to_owned()), ("record", record.to_owned())]
        }
        (_, None) if name.is_empty() => Vec::new(),
        _ => return Err("a handshake has no path; write tls://ADDRESS:PORT".into()),
    };
    let given = keys.into_iter().filter(|(_, value)| !value.is_empty());
    Ok(given.map(|(key, it)| (key.into(), it.into())).collect())
}
