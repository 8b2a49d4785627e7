//! Checks that carry data: what is said to a backend, and what it must answer.

use std::fmt;
use std::ops::RangeInclusive;

use super::keywords::keywords;
use super::{CheckType, Protocol};

/// The most of an HTTP body, or of any other answer, that is read.
pub const MAX_BODY_BYTES: usize = 64 << 10;
/// The most of the status lines and headers of one HTTP answer. curl has the same limit.
pub const MAX_HEADER_BYTES: usize = 300 << 10;
/// The most memory that a compiled regular expression may take.
pub const MAX_REGEX_BYTES: usize = 256 << 10;

#[derive(Clone, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct DataCheck {
    pub application: Application,
    /// UDP only for `expect` and `dns`, and then with neither TLS nor the PROXY protocol.
    pub transport: Protocol,
    pub tls: Option<TlsOptions>,
    pub proxy_protocol: Option<ProxyProtocol>,
}

#[derive(Clone, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub enum Application {
    Http(HttpCheck),
    Grpc(GrpcCheck),
    /// Nothing but the TLS handshake.
    Handshake,
    Expect(ExpectCheck),
    Dns(DnsCheck),
}

impl DataCheck {
    /// Over TCP, with neither TLS nor the PROXY protocol.
    pub fn plain(application: Application) -> Self {
        Self {
            application,
            transport: Protocol::Tcp,
            tls: None,
            proxy_protocol: None,
        }
    }

    pub fn check_type(&self) -> CheckType {
        match self.application {
            Application::Http(_) if self.tls.is_some() => CheckType::Https,
            Application::Http(_) => CheckType::Http,
            Application::Grpc(_) => CheckType::Grpc,
            Application::Handshake => CheckType::Tls,
            Application::Expect(_) => CheckType::Expect,
            Application::Dns(_) => CheckType::Dns,
        }
    }

    /// Whether anything is awaited after the TLS handshake.
    pub fn has_answer(&self) -> bool {
        !matches!(self.application, Application::Handshake)
    }

    /// Whether a connection that has passed is kept for the next check.
    pub fn reuses_connection(&self) -> bool {
        match &self.application {
            Application::Http(HttpCheck { reuse, .. })
            | Application::Grpc(GrpcCheck { reuse, .. }) => *reuse,
            Application::Handshake | Application::Expect(_) | Application::Dns(_) => false,
        }
    }
}

#[derive(Clone, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct HttpCheck {
    pub method: String,
    /// It starts with a slash, and may have a query.
    pub path: String,
    /// When `None`, the backend's address.
    pub host: Option<String>,
    /// Sorted by name. One named `User-Agent` or `Accept` replaces ours.
    pub headers: Vec<(String, Secret)>,
    pub status: StatusCodes,
    /// Text that the body must contain.
    pub body: Option<String>,
    pub body_regex: Option<String>,
    pub http2: bool,
    pub reuse: bool,
}

impl Default for HttpCheck {
    fn default() -> Self {
        Self {
            method: "GET".into(),
            path: "/".into(),
            host: None,
            headers: Vec::new(),
            status: StatusCodes::from_iter([200..=399]),
            body: None,
            body_regex: None,
            http2: false,
            reuse: false,
        }
    }
}

/// A set of HTTP status codes. Sets with the same members are equal, however they were written.
#[derive(Clone, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct StatusCodes(Vec<(u16, u16)>);

impl StatusCodes {
    pub fn contains(&self, code: u16) -> bool {
        (self.0.iter()).any(|&(first, last)| (first..=last).contains(&code))
    }
}

impl FromIterator<RangeInclusive<u16>> for StatusCodes {
    fn from_iter<I: IntoIterator<Item = RangeInclusive<u16>>>(ranges: I) -> Self {
        let mut ranges: Vec<_> = ranges.into_iter().map(RangeInclusive::into_inner).collect();
        ranges.sort_unstable();
        ranges.dedup_by(|next, kept| {
            let joins = next.0 <= kept.1.saturating_add(1);
            if joins {
                kept.1 = kept.1.max(next.1);
            }
            joins
        });
        Self(ranges)
    }
}

/// As a config has it: `200-299, 404`.
impl fmt::Display for StatusCodes {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let ranges = self.0.iter().map(|&(first, last)| match first == last {
            true => first.to_string(),
            false => format!("{first}-{last}"),
        });
        f.write_str(&ranges.collect::<Vec<_>>().join(", "))
    }
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct GrpcCheck {
    /// Empty for the server as a whole.
    pub service: String,
    pub reuse: bool,
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct ExpectCheck {
    /// Empty if the backend speaks first, which it can only over TCP.
    pub send: Secret,
    /// When `None`, any answer passes.
    pub expect: Option<Expected>,
}

#[derive(Clone, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub enum Expected {
    Regex(String),
    /// Bytes that the answer must contain.
    Bytes(Vec<u8>),
}

#[derive(Clone, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct DnsCheck {
    /// In ASCII, with a dot at its end.
    pub name: String,
    pub record: RecordType,
    pub rcode: Rcode,
    /// What one record of the answer must hold, such as an address or a name.
    pub answer: Option<String>,
}

impl Default for DnsCheck {
    fn default() -> Self {
        Self {
            name: ".".into(),
            record: RecordType::Soa,
            rcode: Rcode::NoError,
            answer: None,
        }
    }
}

keywords! {
    /// The DNS records that a check can ask for.
    RecordType {
        A = "A",
        Aaaa = "AAAA",
        Cname = "CNAME",
        Mx = "MX",
        Ns = "NS",
        Ptr = "PTR",
        Soa = "SOA",
        Srv = "SRV",
        Txt = "TXT",
    }
}

keywords! {
    /// The response codes of RFC 1035 and RFC 2136, in the order of their numbers.
    Rcode {
        NoError = "NOERROR",
        FormErr = "FORMERR",
        ServFail = "SERVFAIL",
        NxDomain = "NXDOMAIN",
        NotImp = "NOTIMP",
        Refused = "REFUSED",
        YxDomain = "YXDOMAIN",
        YxRrset = "YXRRSET",
        NxRrset = "NXRRSET",
        NotAuth = "NOTAUTH",
        NotZone = "NOTZONE",
    }
}

keywords! {
    /// The version of the PROXY protocol whose header goes first.
    ProxyProtocol {
        V1 = "v1",
        V2 = "v2",
    }
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct TlsOptions {
    /// The name of a `[tls.NAME]` section. Without one, the certificate is not verified.
    pub profile: Option<String>,
    /// For SNI and for verifying. When `None`, an HTTP check's `host`, or else the backend's address.
    pub server_name: Option<String>,
}

/// What the files of a `[tls.NAME]` section hold, in DER.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct TlsProfile {
    pub authorities: Vec<Vec<u8>>,
    pub client: Option<ClientCertificate>,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct ClientCertificate {
    pub chain: Vec<Vec<u8>>,
    pub key: Secret,
}

/// Bytes that may hold a password, and so must reach no log, event or read-only listener.
#[derive(Clone, Default, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct Secret(Box<[u8]>);

impl Secret {
    pub fn new(bytes: impl Into<Vec<u8>>) -> Self {
        Self(bytes.into().into())
    }

    pub fn expose(&self) -> &[u8] {
        &self.0
    }
}

impl fmt::Debug for Secret {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("(hidden)")
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn status_codes_are_the_same_however_they_are_written() {
        let codes = StatusCodes::from_iter([404..=404, 204..=299, 200..=203, 250..=250]);
        assert_eq!(codes, StatusCodes::from_iter([200..=299, 404..=404]));
        assert_eq!(codes.to_string(), "200-299, 404");
        let passes = [199, 200, 299, 300, 404].map(|code| codes.contains(code));
        assert_eq!(passes, [false, true, true, false, true]);
    }
}
