//! The request of a check that speaks HTTP/2.

use std::net::{Ipv6Addr, SocketAddr};

use bytes::Bytes;
use evpulse_engine::{DataCheck, GrpcCheck, HttpCheck};
use http::header::{CONTENT_TYPE, TE, USER_AGENT};
use http::uri::{Authority, PathAndQuery, Scheme};
use http::{HeaderMap, HeaderValue, Method, Request, Uri, Version};

use super::grpc;
use crate::conversation::answer::Conditions;
use crate::conversation::{Unavailable, request};

/// RFC 9113, section 8.2.2 forbids them.
const HTTP1_HEADERS: [&str; 5] = [
    "connection",
    "keep-alive",
    "proxy-connection",
    "transfer-encoding",
    "upgrade",
];

pub struct Script {
    method: Method,
    scheme: Scheme,
    /// When `None`, the backend's address.
    authority: Option<Authority>,
    path: PathAndQuery,
    headers: HeaderMap,
    pub body: Bytes,
    pub judge: Judge,
    pub reuse: bool,
}

pub enum Judge {
    Http(Conditions),
    Grpc,
}

impl Script {
    pub fn http(check: &DataCheck, http: &HttpCheck) -> Result<Self, Unavailable> {
        let (mut headers, mut authority) = (HeaderMap::new(), None);
        for header in request::headers(http) {
            let is_forbidden = HTTP1_HEADERS.iter().any(|name| header.is(name))
                || (header.is("te") && header.value != b"trailers");
            if header.is("host") {
                authority = Some(Authority::try_from(header.value).map_err(|_| Unavailable)?);
            } else if !is_forbidden {
                let (name, value) = header.parse()?;
                headers.try_append(name, value).map_err(|_| Unavailable)?;
            }
        }
        Ok(Self {
            method: http.method.parse().map_err(|_| Unavailable)?,
            scheme: scheme(check),
            authority,
            path: http.path.parse().map_err(|_| Unavailable)?,
            headers,
            body: Bytes::new(),
            judge: Judge::Http(Conditions::new(http)?),
            reuse: http.reuse,
        })
    }

    pub fn grpc(check: &DataCheck, grpc: &GrpcCheck) -> Result<Self, Unavailable> {
        let name = check.tls.as_ref().and_then(|tls| tls.server_name.as_ref());
        let authority = name.map(|name| match name.parse::<Ipv6Addr>() {
            Ok(address) => format!("[{address}]").parse(),
            Err(_) => name.parse(),
        });
        let headers = [
            (CONTENT_TYPE, grpc::CONTENT_TYPE),
            (TE, "trailers"),
            (USER_AGENT, request::USER_AGENT),
        ];
        Ok(Self {
            method: Method::POST,
            scheme: scheme(check),
            authority: authority.transpose().map_err(|_| Unavailable)?,
            path: PathAndQuery::from_static(grpc::PATH),
            headers: HeaderMap::from_iter(
                headers.map(|(name, value)| (name, HeaderValue::from_static(value))),
            ),
            body: grpc::request(&grpc.service),
            judge: Judge::Grpc,
            reuse: grpc.reuse,
        })
    }

    pub fn request_bytes(&self) -> usize {
        let headers = (self.headers.iter()).map(|(name, value)| name.as_str().len() + value.len());
        // HPACK's Huffman code makes a rare byte up to four times as long.
        4 * (headers.sum::<usize>() + self.path.as_str().len()) + self.body.len()
    }

    pub fn request(&self, backend: SocketAddr) -> Option<Request<()>> {
        let authority = match &self.authority {
            Some(authority) => authority.clone(),
            None => Authority::try_from(backend.to_string()).ok()?,
        };
        let uri = Uri::builder()
            .scheme(self.scheme.clone())
            .authority(authority)
            .path_and_query(self.path.clone());
        let mut request = Request::new(());
        *request.method_mut() = self.method.clone();
        *request.uri_mut() = uri.build().ok()?;
        *request.version_mut() = Version::HTTP_2;
        *request.headers_mut() = self.headers.clone();
        Some(request)
    }
}

fn scheme(check: &DataCheck) -> Scheme {
    match check.tls {
        Some(_) => Scheme::HTTPS,
        None => Scheme::HTTP,
    }
}
