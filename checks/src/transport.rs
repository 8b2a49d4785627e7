//! Carrying a conversation over TCP or UDP.

use std::time::Duration;

use evpulse_engine::stream::Opening;
use evpulse_engine::{Protocol, Time};

use crate::conversation::{Conversation, Next};
use crate::tcp::{PeerEnd, Stack, TcpClient};

/// A lost segment is sent again after a quarter of the check's timeout, within these bounds. The upper
/// one is what a backend that runs Linux takes for its own.
const RETRANSMIT_AFTER: [Duration; 2] = [Duration::from_millis(10), Duration::from_millis(200)];

pub struct Transport {
    /// `None` over UDP.
    tcp: Option<TcpClient>,
    /// What to use again, and when, if nothing comes from the backend. Over UDP it is the request.
    /// Over TCP it is the SYN-ACK, whose ACK a backend that speaks first may be waiting for.
    repeat: Option<(Vec<u8>, Time)>,
    has_peer_ended: bool,
}

impl Transport {
    pub fn open(
        stack: &mut Stack,
        (opening, syn_ack): (&Opening, &[u8]),
        conversation: &mut Conversation,
        now: Time,
        mut send: impl FnMut(&[u8]),
    ) -> Self {
        let (tcp, repeat) = match opening.check.transport {
            Protocol::Tcp => {
                let [least, most] = RETRANSMIT_AFTER;
                let wait = (opening.timeout / 4).clamp(least, most);
                let mut tcp = TcpClient::new(stack, opening.token, wait, now);
                tcp.receive(stack, syn_ack, now, send);
                let is_silent = conversation.output().is_empty();
                (Some(tcp), is_silent.then(|| (syn_ack.to_vec(), now + wait)))
            }
            Protocol::Udp => {
                let request = std::mem::take(conversation.output());
                send(&request);
                (None, Some((request, now + opening.timeout / 2)))
            }
        };
        Self {
            tcp,
            repeat,
            has_peer_ended: false,
        }
    }

    pub fn receive(
        &mut self,
        stack: &mut Stack,
        bytes: &[u8],
        conversation: &mut Conversation,
        now: Time,
        send: impl FnMut(&[u8]),
    ) {
        let Some(tcp) = &mut self.tcp else {
            return conversation.receive(bytes);
        };
        tcp.receive(stack, bytes, now, send);
        let end = tcp.read(|bytes| {
            self.repeat = None;
            conversation.receive(bytes);
        });
        match end.filter(|_| !std::mem::replace(&mut self.has_peer_ended, true)) {
            Some(PeerEnd::Closed) => conversation.peer_closed(),
            Some(PeerEnd::Reset) => conversation.peer_reset(),
            None => {}
        }
    }

    /// Sends the conversation's `output` and whatever else is due, and ends the connection if `next`
    /// says so. True once it has ended.
    pub fn transmit(
        &mut self,
        stack: &mut Stack,
        (output, next): (&mut Vec<u8>, Next),
        now: Time,
        mut send: impl FnMut(&[u8]),
    ) -> bool {
        self.repeat.take_if(|_| next != Next::Wait);
        let repeat = self.repeat.take_if(|&mut (_, due)| due <= now);
        let Some(tcp) = &mut self.tcp else {
            repeat.inspect(|(request, _)| send(request));
            return next != Next::Wait;
        };
        if let Some((syn_ack, _)) = repeat {
            tcp.receive(stack, &syn_ack, now, &mut send);
        }
        tcp.write(output);
        match next {
            Next::Close if output.is_empty() => tcp.close(),
            Next::Reset => tcp.reset(),
            Next::Wait | Next::Keep | Next::Close => {}
        }
        tcp.transmit(stack, now, send);
        tcp.has_ended()
    }

    pub fn has_unacknowledged_bytes(&mut self) -> bool {
        (self.tcp.as_mut()).is_some_and(TcpClient::has_unacknowledged_bytes)
    }

    pub fn recycle(self, stack: &mut Stack) {
        self.tcp.into_iter().for_each(|tcp| tcp.recycle(stack));
    }

    pub fn next_timer(&self, stack: &mut Stack, now: Time) -> Option<Time> {
        let retransmission = self.tcp.as_ref().and_then(|tcp| tcp.next_timer(stack, now));
        let repeat = self.repeat.as_ref().map(|&(_, due)| due);
        retransmission.into_iter().chain(repeat).min()
    }
}
