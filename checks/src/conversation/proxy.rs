//! The header of the PROXY protocol, which goes before all else.

use std::io::Write;

use evpulse_engine::ProxyProtocol;

use super::Endpoints;

/// The signature, and then the `LOCAL` command with no addresses, which is meant for health checks.
const V2_LOCAL: &[u8; 16] = b"\r\n\r\n\0\r\nQUIT\n\x20\0\0\0";

pub fn write_header(version: ProxyProtocol, endpoints: Endpoints, output: &mut Vec<u8>) {
    match version {
        ProxyProtocol::V1 => {
            let Endpoints { source, backend } = endpoints;
            let family = if backend.is_ipv4() { 4 } else { 6 };
            let _ = write!(
                output,
                "PROXY TCP{family} {} {} {} {}\r\n",
                source.ip(),
                backend.ip(),
                source.port(),
                backend.port()
            );
        }
        ProxyProtocol::V2 => output.extend_from_slice(V2_LOCAL),
    }
}
