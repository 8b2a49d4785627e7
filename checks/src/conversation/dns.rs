//! One DNS query, over UDP or TCP.
//!
//! smoltcp's parser reads a record only when asked to, so a truncated answer can still be judged,
//! and the sections that no check looks at cost nothing.

use std::net::IpAddr;
use std::sync::Arc;

use evpulse_engine::{DataFailure, DnsCheck, Malformed, Protocol, Rcode, RecordType, Step};
use smoltcp::wire::{
    DnsFlags, DnsOpcode, DnsPacket, DnsQueryType, DnsQuestion, DnsRecord, DnsRecordData, DnsRepr,
};

use super::progress::Progress;
use super::{Unavailable, Verdict};

/// Each name can be a long chain of pointers, so the work has to be bounded by their number.
const MAX_RECORDS: u16 = 256;
const MAX_LABEL_BYTES: usize = 63;
const MAX_NAME_BYTES: usize = 255;
/// An OPT record (RFC 6891) that allows an answer of 1,232 bytes, which any IPv6 path carries.
const EDNS: [u8; 11] = [0, 0, 41, 0x04, 0xd0, 0, 0, 0, 0, 0, 0];
const MALFORMED: DataFailure = DataFailure::Malformed(Malformed::Dns);
const RCODES: [Rcode; 11] = [
    Rcode::NoError,
    Rcode::FormErr,
    Rcode::ServFail,
    Rcode::NxDomain,
    Rcode::NotImp,
    Rcode::Refused,
    Rcode::YxDomain,
    Rcode::YxRrset,
    Rcode::NxRrset,
    Rcode::NotAuth,
    Rcode::NotZone,
];

type Message<'a> = DnsPacket<&'a [u8]>;

pub struct Script {
    check: DnsCheck,
    transport: Protocol,
    /// With an id of zero.
    query: Vec<u8>,
}

impl Script {
    pub fn new(check: &DnsCheck, transport: Protocol) -> Result<Self, Unavailable> {
        let repr = DnsRepr {
            transaction_id: 0,
            opcode: DnsOpcode::Query,
            flags: DnsFlags::RECURSION_DESIRED,
            question: DnsQuestion {
                name: &encode_name(&check.name)?,
                type_: query_type(check.record),
            },
        };
        let mut query = vec![0; repr.buffer_len()];
        let mut packet = DnsPacket::new_unchecked(&mut query[..]);
        repr.emit(&mut packet);
        // Only a check that reads the records is hurt by truncation.
        if transport == Protocol::Udp && check.answer.is_some() {
            packet.set_additional_record_count(1);
            query.extend_from_slice(&EDNS);
        }
        Ok(Self {
            check: check.clone(),
            transport,
            query,
        })
    }

    pub fn request_bytes(&self) -> usize {
        self.query.len()
    }

    /// `None` if this is not the answer to our query.
    fn judge(&self, id: u16, bytes: &[u8]) -> Option<Verdict> {
        let message = Message::new_checked(bytes).ok()?;
        if message.transaction_id() != id || !message.flags().contains(DnsFlags::RESPONSE) {
            return None;
        }
        let rcode = u8::from(message.rcode());
        let records = match message.question_count() {
            // Some servers leave the question out of an error.
            0 if rcode != 0 => message.payload(),
            1 => {
                let (records, question) = DnsQuestion::parse(message.payload()).ok()?;
                let is_ours = question.type_ == query_type(self.check.record)
                    && is_name(&message, question.name, &self.check.name);
                is_ours.then_some(records)?
            }
            _ => return None,
        };
        Some(match (RCODES.get(usize::from(rcode)), &self.check.answer) {
            (None, _) => Err(MALFORMED),
            (Some(&rcode), _) if rcode != self.check.rcode => Err(DataFailure::Rcode(rcode)),
            (_, None) => Ok(()),
            (_, Some(wanted)) => match self.find(&message, records, wanted) {
                Err(_) if message.flags().contains(DnsFlags::TRUNCATED) => {
                    Err(DataFailure::Malformed(Malformed::DnsTruncated))
                }
                verdict => verdict,
            },
        })
    }

    fn find(&self, message: &Message, mut records: &[u8], wanted: &str) -> Verdict {
        let address = wanted.parse::<IpAddr>().ok();
        for _ in 0..message.answer_record_count().min(MAX_RECORDS) {
            let (rest, record) = DnsRecord::parse(records).map_err(|_| MALFORMED)?;
            records = rest;
            let names = |data: &[u8], offset| {
                (data.get(offset..)).is_some_and(|name| is_name(message, name, wanted))
            };
            let holds = match (self.check.record, record.data) {
                (RecordType::A, DnsRecordData::A(found)) => address == Some(found.into()),
                (RecordType::Cname, DnsRecordData::Cname(name)) => names(name, 0),
                (asked, DnsRecordData::Other(kind, data)) if kind == query_type(asked) => {
                    match asked {
                        RecordType::Aaaa => <[u8; 16]>::try_from(data)
                            .is_ok_and(|found| address == Some(found.into())),
                        RecordType::Txt => is_text(data, wanted.as_bytes()),
                        // After the preference.
                        RecordType::Mx => names(data, 2),
                        // After the priority, the weight and the port.
                        RecordType::Srv => names(data, 6),
                        _ => names(data, 0),
                    }
                }
                _ => false,
            };
            if holds {
                return Ok(());
            }
        }
        Err(DataFailure::RecordMissing)
    }
}

pub struct Client {
    script: Arc<Script>,
    id: u16,
    /// Over TCP, the answer so far, after two bytes of length.
    received: Vec<u8>,
}

impl Client {
    pub fn new(script: Arc<Script>, id: u16) -> Self {
        Self {
            script,
            id,
            received: Vec::new(),
        }
    }

    pub fn ask(&self, output: &mut Vec<u8>) {
        let query = &self.script.query;
        if self.script.transport != Protocol::Udp {
            output.extend_from_slice(&(query.len() as u16).to_be_bytes());
        }
        output.extend_from_slice(&self.id.to_be_bytes());
        output.extend_from_slice(&query[2..]);
    }

    pub fn receive(&mut self, bytes: &[u8], progress: &mut Progress) {
        if self.script.transport == Protocol::Udp {
            // Any other datagram may be a late answer to an earlier query.
            if let Some(verdict) = self.script.judge(self.id, bytes) {
                progress.conclude(verdict);
            }
        } else if !bytes.is_empty() {
            progress.step = Step::RestOfAnswer;
            self.received.extend_from_slice(bytes);
            if let Some((length, rest)) = self.received.split_first_chunk()
                && let Some(message) = rest.get(..usize::from(u16::from_be_bytes(*length)))
            {
                progress.conclude((self.script.judge(self.id, message)).unwrap_or(Err(MALFORMED)));
            }
        }
    }

    pub fn held_bytes(&self) -> usize {
        self.received.capacity()
    }
}

fn query_type(record: RecordType) -> DnsQueryType {
    DnsQueryType::from(match record {
        RecordType::A => 1,
        RecordType::Ns => 2,
        RecordType::Cname => 5,
        RecordType::Soa => 6,
        RecordType::Ptr => 12,
        RecordType::Mx => 15,
        RecordType::Txt => 16,
        RecordType::Aaaa => 28,
        RecordType::Srv => 33,
    })
}

fn labels(name: &str) -> impl Iterator<Item = &[u8]> {
    (name.split('.').map(str::as_bytes)).filter(|label| !label.is_empty())
}

fn encode_name(name: &str) -> Result<Vec<u8>, Unavailable> {
    let mut encoded = Vec::new();
    for label in labels(name) {
        if label.len() > MAX_LABEL_BYTES {
            return Err(Unavailable);
        }
        encoded.push(label.len() as u8);
        encoded.extend_from_slice(label);
    }
    encoded.push(0);
    (encoded.len() <= MAX_NAME_BYTES)
        .then_some(encoded)
        .ok_or(Unavailable)
}

fn is_name(message: &Message, encoded: &[u8], wanted: &str) -> bool {
    let mut found = message.parse_name(encoded);
    labels(wanted)
        .all(|label| matches!(found.next(), Some(Ok(next)) if next.eq_ignore_ascii_case(label)))
        && found.next().is_none()
}

/// `wanted` is one of the record's strings, or all of them joined.
fn is_text(mut data: &[u8], wanted: &[u8]) -> bool {
    let mut unmatched = Some(wanted);
    while let Some((&length, rest)) = data.split_first() {
        let Some((string, rest)) = rest.split_at_checked(length.into()) else {
            return false;
        };
        if string == wanted {
            return true;
        }
        unmatched = unmatched.and_then(|text| text.strip_prefix(string));
        data = rest;
    }
    unmatched.is_some_and(<[u8]>::is_empty)
}
