//! The whole path of a check that carries data: frames go to the prober, and through it to the TCP
//! stack and the conversation.
//!
//! An input is a byte of options for the [`Rig`], a byte that chooses the check, the length of an
//! answer in two bytes, that answer, and then [`Edit`]s. Each edit's choice names a connection and
//! what its backend sends next, with the right ports and sequence numbers.

use std::collections::BTreeSet;
use std::time::Duration;

use evpulse_checks::Runner;
use evpulse_engine::packet::{Checksum, Ends, LongFrame, Payload};
use evpulse_engine::stream::{MAX_SEGMENT_SIZE, StreamCommand, StreamEvent, StreamId};
use evpulse_engine::{Application, Protocol, TlsOptions, Vni};

use crate::conversation::checks;
use crate::edit::Edit;
use crate::prober::{BACKEND_MAC, Rig, SOURCE};

const FIN: u8 = 1;
const SYN: u8 = 2;
const RST: u8 = 4;
const ACK: u8 = 16;
/// It is near the end of the sequence space, so that an answer wraps around.
const FIRST_SEQUENCE: u32 = u32::MAX - 20;
/// An MSS of 48, window scaling, SACK and timestamps.
const SYN_OPTIONS: [u8; 20] = [
    2, 4, 0, 48, 3, 3, 14, 4, 2, 8, 10, 0, 0, 0, 1, 0, 0, 0, 0, 1,
];
/// After this long with no frame from a backend, each of its connections has ended.
const SILENCE_SECONDS: u32 = 12;

pub fn segments(input: &[u8]) -> bool {
    let Some((&[options, choice, high, low], rest)) = input.split_first_chunk() else {
        return false;
    };
    let (answer, edits) = rest.split_at(rest.len().min(u16::from_be_bytes([high, low]).into()));
    let mut checks = checks();
    let mut check = checks.swap_remove(usize::from(choice & 0x7f) % checks.len());
    if choice & 0x80 != 0 && check.transport == Protocol::Tcp {
        check.tls = Some(TlsOptions::default());
    }
    let is_dns = matches!(check.application, Application::Dns(_));
    let mut host = Host {
        rig: Rig::new(options, &[check.into()]),
        runner: Runner::default(),
        flows: Vec::new(),
        open: BTreeSet::new(),
        has_passed: false,
    };
    host.turn();
    for edit in Edit::list(edits) {
        let Some(flow) = host.flows.iter_mut().rev().nth((edit.choice >> 4).into()) else {
            continue;
        };
        if let Some(frame) = flow.next_frame(edit.choice & 15, answer, is_dns) {
            let delivery = host.rig.deliver(flow.vni, frame, &edit);
            let answers = delivery.map(|it| (it.vni, it.answers));
            if let Some((vni, answers)) = answers {
                (host.rig.probes.0).extend(answers.into_iter().map(|frame| (vni, frame)));
            }
        }
        host.turn();
        if edit.pause > 0 {
            host.wait(Duration::from_millis(8) * edit.pause.into());
        }
    }
    let mut lingering = host.open.clone();
    for _ in 0..SILENCE_SECONDS {
        let closed = host.wait(Duration::from_secs(1));
        lingering.retain(|id| !closed.contains(id));
        if lingering.is_empty() {
            return host.has_passed;
        }
    }
    panic!("the streams {lingering:?} never ended");
}

struct Host {
    rig: Rig,
    runner: Runner,
    flows: Vec<Flow>,
    open: BTreeSet<StreamId>,
    has_passed: bool,
}

impl Host {
    fn wait(&mut self, span: Duration) -> Vec<StreamId> {
        self.rig.wait(span);
        self.turn()
    }

    /// Takes one turn of the check thread, and gives the streams that have ended in it.
    fn turn(&mut self) -> Vec<StreamId> {
        let (rig, mut closed) = (&mut self.rig, Vec::new());
        if let Some(commands) = rig.prober.stream_commands() {
            for (command, _) in commands.iter() {
                if let StreamCommand::Open(id, _) = command {
                    assert!(self.open.insert(*id), "the stream {id} was opened twice");
                }
            }
            (commands.iter()).for_each(|(it, bytes)| self.runner.handle(it, bytes, rig.now));
        }
        if let Some(events) = self.runner.poll(rig.now) {
            for (event, _) in events.events.iter() {
                match event {
                    StreamEvent::Verdict(_, verdict) => self.has_passed |= verdict.result.is_ok(),
                    StreamEvent::Closed(id) => closed.extend(self.open.take(id)),
                    _ => {}
                }
            }
            (rig.prober).take_stream_events(&events, rig.now, &mut rig.probes);
        }
        for (vni, frame) in std::mem::take(&mut rig.probes.0) {
            if let Some((sent, checksum)) = Payload::parse(&frame) {
                assert_eq!(checksum, Checksum::Right);
                self.note(vni, &sent);
            }
        }
        closed
    }

    /// Learns from what this host has sent, as its backend would.
    fn note(&mut self, vni: Vni, sent: &Payload<'_>) {
        let key = (vni, sent.ends, sent.from_port);
        let known = (self.flows.iter_mut()).find(|it| (it.vni, it.ends, it.port) == key);
        let end = sent.tcp().map(|tcp| {
            let length = tcp.payload().len() + usize::from(tcp.syn() || tcp.fin());
            tcp.sequence_number().wrapping_add(length as u32)
        });
        match (known, sent.tcp()) {
            (Some(flow), _) => flow.acknowledgement = end,
            (None, Some(tcp)) if !tcp.syn() => {}
            (None, _) => self.flows.push(Flow {
                vni,
                ends: sent.ends,
                port: sent.from_port,
                acknowledgement: end,
                first_bytes: sent.bytes.first_chunk().copied().unwrap_or_default(),
                offset: 0,
            }),
        }
    }
}

/// A backend's side of one connection.
struct Flow {
    vni: Vni,
    /// From this host to the backend.
    ends: Ends,
    port: u16,
    /// `None` over UDP.
    acknowledgement: Option<u32>,
    /// Of a DNS query over UDP, they are its id.
    first_bytes: [u8; 2],
    /// How much it has sent. The answer is sent over and over.
    offset: usize,
}

impl Flow {
    fn next_frame(&mut self, action: u8, answer: &[u8], is_dns: bool) -> Option<LongFrame> {
        let (protocol, bytes) = match self.acknowledgement {
            Some(number) => (Protocol::Tcp, self.next_segment(action, answer, number)),
            None if is_dns => (
                Protocol::Udp,
                [&self.first_bytes, answer.get(2..)?].concat(),
            ),
            None => (Protocol::Udp, answer.into()),
        };
        let payload = Payload {
            from_mac: BACKEND_MAC,
            to_mac: SOURCE.mac,
            ends: self.ends.reversed(),
            protocol,
            from_port: 80,
            to_port: self.port,
            bytes: &bytes,
        };
        payload.frame()
    }

    fn next_segment(&mut self, action: u8, answer: &[u8], acknowledgement: u32) -> Vec<u8> {
        let full = usize::from(MAX_SEGMENT_SIZE);
        // The flags, the most data, and how far from the next byte it starts.
        let (flags, length, shift): (u8, usize, isize) = match action {
            0 | 1 => (SYN | ACK, 0, 0),
            2 => (ACK, full, 0),
            3 => (ACK, 16, 0),
            4 => (ACK, 1, 0),
            5 => (ACK, 16, 16),
            6 => (ACK, 16, -8),
            7 => (ACK, full, 4000),
            8 => (ACK | FIN, 0, 0),
            9 => (ACK | FIN, full, 0),
            10 => (ACK | FIN, 16, 16),
            11 => (RST, 0, 0),
            12 => (RST | ACK, 0, 1),
            _ => (ACK, 0, 0),
        };
        let start = self.offset.saturating_add_signed(shift);
        let rest = &answer[start % answer.len().max(1)..];
        let data = &rest[..rest.len().min(length)];
        let sequence = match flags & SYN {
            0 => FIRST_SEQUENCE.wrapping_add(1 + start as u32),
            _ => FIRST_SEQUENCE,
        };
        if shift == 0 {
            self.offset += data.len() + usize::from(flags & FIN);
        }
        let options = if action == 1 { &SYN_OPTIONS[..] } else { &[] };
        let window: u16 = match action {
            14 => 0,
            15 => 1,
            _ => 4096,
        };
        [
            &[0; 4][..],
            &sequence.to_be_bytes(),
            &acknowledgement.to_be_bytes(),
            &[(5 + options.len() as u8 / 4) << 4, flags],
            &window.to_be_bytes(),
            &[0; 4],
            options,
            data,
        ]
        .concat()
    }
}
