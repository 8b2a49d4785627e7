//! A proxy for one member of etcd, on which one stream can stall or lag while the others go on.

use std::io::{self, Read, Write};
use std::net::{Shutdown, SocketAddr, TcpListener, TcpStream};
use std::sync::{Arc, Mutex, Weak, mpsc};
use std::thread;
use std::time::Duration;

use anyhow::Result;
use evpulse_lab::Netns;

/// The type of an HTTP/2 frame (RFC 9113 6.1).
const DATA: u8 = 0;

/// The bytes from etcd that start the fault, and then the time between frames, if any pass.
type Trigger = Mutex<Option<(&'static [u8], Option<Duration>)>>;

/// It takes no more connections once it is dropped.
pub struct Relay {
    pub address: SocketAddr,
    trigger: Arc<Trigger>,
}

impl Relay {
    pub fn start(netns: &Netns, member: SocketAddr) -> Result<Self> {
        netns.enter(|| {
            let listener = TcpListener::bind((member.ip(), 0))?;
            listener.set_nonblocking(true)?;
            let (address, trigger) = (listener.local_addr()?, Arc::default());
            let alive = Arc::downgrade(&trigger);
            // A thread starts in the namespace of its parent.
            thread::spawn(move || {
                while let Some(trigger) = alive.upgrade() {
                    match listener.accept() {
                        Ok((client, _)) => drop(join(client, member, Arc::downgrade(&trigger))),
                        Err(_) => thread::sleep(Duration::from_millis(20)),
                    }
                }
            });
            Ok(Self { address, trigger })
        })
    }

    /// The next stream on which etcd says `phrase` loses that, and all that follows.
    pub fn stall_at(&self, phrase: &'static str) {
        *self.trigger.lock().unwrap() = Some((phrase.as_bytes(), None));
    }

    /// The next stream on which etcd says `phrase` passes one frame in each `pace`.
    pub fn slow_at(&self, phrase: &'static str, pace: Duration) {
        *self.trigger.lock().unwrap() = Some((phrase.as_bytes(), Some(pace)));
    }
}

fn join(client: TcpStream, member: SocketAddr, trigger: Weak<Trigger>) -> io::Result<()> {
    let server = TcpStream::connect(member)?;
    let (mut requests, mut onward) = (client.try_clone()?, server.try_clone()?);
    thread::spawn(move || {
        let _ = io::copy(&mut requests, &mut onward);
        onward.shutdown(Shutdown::Both)
    });
    thread::spawn(move || pass_answers(server, client, &trigger));
    Ok(())
}

fn pass_answers(mut from: TcpStream, to: TcpStream, trigger: &Weak<Trigger>) -> io::Result<()> {
    let to = Arc::new(Mutex::new(to));
    let (mut header, mut hindered) = ([0; 9], None);
    while let (Ok(()), Some(trigger)) = (from.read_exact(&mut header), trigger.upgrade()) {
        let [high, middle, low, kind, _flags, stream @ ..] = header;
        let mut payload = vec![0; u32::from_be_bytes([0, high, middle, low]) as usize];
        from.read_exact(&mut payload)?;
        let said = |phrase: &[u8]| payload.windows(phrase.len()).any(|it| it == phrase);
        if let Some((_, pace)) = trigger.lock().unwrap().take_if(|it| said(it.0)) {
            hindered = Some((stream, trickle(to.clone(), pace)));
        }
        let frame = [&header[..], &payload].concat();
        match &hindered {
            Some((it, queue)) if kind == DATA && *it == stream => drop(queue.send(frame)),
            _ => to.lock().unwrap().write_all(&frame)?,
        }
    }
    to.lock().unwrap().shutdown(Shutdown::Both)
}

/// A queue whose frames are passed on at `pace`, or never.
fn trickle(to: Arc<Mutex<TcpStream>>, pace: Option<Duration>) -> mpsc::Sender<Vec<u8>> {
    let (queue, frames) = mpsc::channel::<Vec<u8>>();
    if let Some(pace) = pace {
        thread::spawn(move || {
            frames.iter().try_for_each(|frame| {
                thread::sleep(pace);
                to.lock().unwrap().write_all(&frame)
            })
        });
    }
    queue
}
