//! What a check that carries data has found, beyond its reason.
//!
//! None of it is a backend's own text, so it is safe in any log or page. The daemon puts it into words.

use super::{Rcode, Reason};

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Findings {
    /// Of the last failure, until the backend is up again. A connection that was never made has none.
    pub failure: Option<DataFailure>,
    /// Of the last check.
    pub steps: StepTimes,
    /// When the last certificate that the backend showed expires, in seconds since 1970.
    pub certificate_expires: Option<i64>,
}

/// How long each step waited for the backend, in microseconds. A step that did not end has zero.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct StepTimes {
    pub connect: u32,
    pub tls: u32,
    pub answer: u32,
}

/// What a connected check waits for.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Step {
    TlsHandshake,
    /// The first byte of the answer.
    Answer,
    RestOfAnswer,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum DataFailure {
    TimedOut(Step),
    /// The backend closed the connection, with a FIN or a `close_notify`.
    Closed(Step),
    Reset(Step),
    Malformed(Malformed),
    Tls(TlsFailure),
    HttpStatus(u16),
    /// The body does not contain the check's `body`.
    BodyLacksText,
    /// The body does not match the check's `body_regex`.
    BodyMismatch,
    /// The answer does not match the check's `expect` or `expect_hex`.
    Unexpected,
    /// The health service's `ServingStatus`, which is not `SERVING`.
    NotServing(u8),
    /// The call ended with this `grpc-status`, which is not `OK`.
    GrpcStatus(u8),
    Rcode(Rcode),
    /// No record of a DNS answer holds the check's `answer`.
    RecordMissing,
}

/// How an answer breaks its protocol, or a limit.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Malformed {
    NotHttp,
    HttpHeaders,
    HeadersTooLong,
    HttpBody,
    /// The backend does not speak HTTP/2, or does not agree to it by ALPN.
    NotHttp2,
    Http2,
    Grpc,
    Dns,
    /// A DNS answer was cut short to fit its datagram, and what is left lacks the check's `answer`.
    DnsTruncated,
    /// The backend sent too much that is not the answer, such as pings or session tickets.
    Flood,
    /// It came in more segments than any answer within the limits needs.
    TooManySegments,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum TlsFailure {
    /// In seconds since 1970.
    Expired(i64),
    NotValidBefore(i64),
    WrongName,
    UnknownAuthority,
    BadCertificate,
    /// The backend sent the alert with this number.
    Alert(u8),
    NotTls,
    /// No version or cipher is common, or the backend broke the protocol.
    Handshake,
}

impl DataFailure {
    pub const fn reason(self) -> Reason {
        match self {
            Self::TimedOut(_) => Reason::Timeout,
            Self::Closed(Step::TlsHandshake) | Self::Reset(Step::TlsHandshake) | Self::Tls(_) => {
                Reason::Tls
            }
            Self::Closed(_) | Self::Reset(_) | Self::Malformed(_) => Reason::Protocol,
            Self::HttpStatus(_) => Reason::Status,
            Self::BodyLacksText | Self::BodyMismatch | Self::Unexpected | Self::RecordMissing => {
                Reason::Body
            }
            Self::NotServing(_) | Self::GrpcStatus(_) => Reason::NotServing,
            Self::Rcode(_) => Reason::Rcode,
        }
    }
}
