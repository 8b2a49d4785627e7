//! DNS servers that tell their names, and a client that asks for them.

use std::io::{Read, Write};
use std::net::{SocketAddr, TcpStream, UdpSocket};
use std::time::Duration;

use anyhow::{Context, Result};
use evpulse_lab::servers::{Server, dnsmasq};
use evpulse_lab::{Backend, Client};

const TIMEOUT: Duration = Duration::from_secs(2);
/// A header with one question, and that question: the TXT record of `server.example`.
const QUERY: &[u8] = b"\0\x01\0\0\0\x01\0\0\0\0\0\0\x06server\x07example\0\0\x10\0\x01";
/// From the end of the question to the text: a name, type, class, TTL, and two lengths.
const RECORD_HEADER_LENGTH: usize = 13;

#[derive(Clone, Copy, Debug)]
pub enum Transport {
    Udp,
    Tcp,
}

pub fn serve(backend: &Backend) -> Result<Server> {
    let record = format!("txt-record=server.example,{}\n", backend.name());
    dnsmasq(backend.netns(), &record)
}

/// Asks from a new port, and returns the name of the backend that answered.
pub fn ask(client: &Client, to: SocketAddr, transport: Transport) -> Result<String> {
    let answer = match transport {
        Transport::Udp => over_udp(&client.netns().udp_flow(to, TIMEOUT)?),
        Transport::Tcp => client.netns().enter(|| over_tcp(to)),
    }?;
    let text = answer.get(QUERY.len() + RECORD_HEADER_LENGTH..);
    let text = text.with_context(|| format!("{answer:?} has no record"))?;
    Ok(String::from_utf8_lossy(text).into_owned())
}

fn over_udp(socket: &UdpSocket) -> Result<Vec<u8>> {
    socket.send(QUERY)?;
    let mut answer = [0; 512];
    let length = socket.recv(&mut answer)?;
    Ok(answer[..length].into())
}

fn over_tcp(to: SocketAddr) -> Result<Vec<u8>> {
    let mut stream = TcpStream::connect_timeout(&to, TIMEOUT)?;
    stream.set_read_timeout(Some(TIMEOUT))?;
    stream.write_all(&[&[0, QUERY.len() as u8], QUERY].concat())?;
    let mut length = [0; 2];
    stream.read_exact(&mut length)?;
    let mut answer = vec![0; u16::from_be_bytes(length).into()];
    stream.read_exact(&mut answer)?;
    Ok(answer)
}
