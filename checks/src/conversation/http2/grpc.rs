//! The `Check` call of gRPC's health service, `grpc.health.v1`.

use bytes::{BufMut, Bytes};
use evpulse_engine::{DataFailure, MAX_BODY_BYTES, Malformed};
use http::response::Parts;
use http::{HeaderMap, StatusCode};
use prost::Message;

use crate::conversation::Verdict;
use crate::conversation::progress::Progress;

pub const PATH: &str = "/grpc.health.v1.Health/Check";
pub const CONTENT_TYPE: &str = "application/grpc";
const UNCOMPRESSED: u8 = 0;
const SERVING: i32 = 1;
const MALFORMED: DataFailure = DataFailure::Malformed(Malformed::Grpc);

#[derive(Message)]
struct HealthCheckRequest {
    #[prost(string, tag = "1")]
    service: String,
}

#[derive(Message)]
struct HealthCheckResponse {
    #[prost(int32, tag = "1")]
    status: i32,
}

pub fn request(service: &str) -> Bytes {
    let service = service.into();
    let message = HealthCheckRequest { service }.encode_to_vec();
    let mut framed = vec![UNCOMPRESSED];
    framed.put_u32(message.len() as u32);
    framed.extend(message);
    framed.into()
}

#[derive(Default)]
pub struct Call {
    /// Empty if the head has already failed.
    body: Vec<u8>,
    body_bytes: usize,
}

impl Call {
    pub fn head(&self, head: &Parts, progress: &mut Progress) {
        let is_grpc = (head.headers.get(http::header::CONTENT_TYPE))
            .is_some_and(|value| value.as_bytes().starts_with(CONTENT_TYPE.as_bytes()));
        // A call that fails at once has its status among the headers, and no trailers.
        let failure = match call_status(&head.headers) {
            Some(status @ 1..) => DataFailure::GrpcStatus(status),
            _ if head.status != StatusCode::OK => DataFailure::HttpStatus(head.status.as_u16()),
            _ if !is_grpc => MALFORMED,
            _ => return,
        };
        progress.judge(Err(failure));
    }

    pub fn body(&mut self, piece: &[u8], progress: &mut Progress) {
        self.body_bytes += piece.len();
        if self.body_bytes > MAX_BODY_BYTES {
            progress.refuse(Malformed::Grpc);
        } else if !progress.has_verdict() {
            self.body.extend_from_slice(piece);
        }
    }

    pub fn end(self, trailers: Option<&HeaderMap>) -> Verdict {
        if let status @ 1.. = trailers.and_then(call_status).ok_or(MALFORMED)? {
            return Err(DataFailure::GrpcStatus(status));
        }
        let Some(([UNCOMPRESSED, length @ ..], message)) = self.body.split_first_chunk::<5>()
        else {
            return Err(MALFORMED);
        };
        if u32::from_be_bytes(*length) as usize != message.len() {
            return Err(MALFORMED);
        }
        let response = HealthCheckResponse::decode(message).map_err(|_| MALFORMED)?;
        match response.status {
            SERVING => Ok(()),
            other => Err(DataFailure::NotServing(other.try_into().unwrap_or(u8::MAX))),
        }
    }

    pub fn held_bytes(&self) -> usize {
        self.body.capacity()
    }
}

fn call_status(headers: &HeaderMap) -> Option<u8> {
    headers.get("grpc-status")?.to_str().ok()?.parse().ok()
}
