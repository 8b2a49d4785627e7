//! What to do about missing devices, and about a failure of a check that carries data.

use evpulse_engine::{DataFailure, DevicesError, Malformed, Step, TlsFailure, Vni};

/// `l3vni` is the tenant's.
pub fn for_devices(error: &DevicesError, l3vni: Option<Vni>) -> String {
    match error {
        DevicesError::NoDevice { vni, .. } => {
            let key = if l3vni == Some(*vni) { "l3vni" } else { "vni" };
            format!("correct `{key}`, or make a bridge with a VXLAN device for VNI {vni}")
        }
        DevicesError::NoBridge(vxlan) => format!("run `ip link set {vxlan} master BRIDGE`"),
        DevicesError::NoVlan { vxlan, .. } => {
            format!("run `bridge vlan add dev {vxlan} vid VLAN pvid untagged`")
        }
        DevicesError::NoSvi { bridge, vlan, .. } => {
            format!("run `ip link add vlan{vlan} link {bridge} up type vlan id {vlan}`")
        }
        DevicesError::OtherVrf { svi, l3_vrf, .. } => match l3_vrf {
            Some(vrf) => format!("run `ip link set {svi} master {vrf}`"),
            None => "run `ip link set INTERFACE master VRF` for the L3VNI's interface".to_owned(),
        },
        DevicesError::Down(device) => format!("run `ip link set {device} up`"),
        DevicesError::NotRead(_) => "try again".to_owned(),
    }
}

pub fn remedy(failure: DataFailure) -> &'static str {
    match failure {
        DataFailure::TimedOut(Step::TlsHandshake) => {
            "see whether the application is hung and whether that port speaks TLS; if only long \
             packets are lost, look at the path's MTU"
        }
        DataFailure::TimedOut(Step::Answer) => {
            "see whether the application is hung, or raise the check's timeout"
        }
        DataFailure::TimedOut(Step::RestOfAnswer) => {
            "ask for a shorter answer or raise the check's timeout; if only long packets are lost, \
             look at the path's MTU"
        }
        DataFailure::Closed(_) | DataFailure::Reset(_) => {
            "look at the application's log, and set tls or proxy_protocol if that port needs them"
        }
        DataFailure::Malformed(malformed) => malformed_remedy(malformed),
        DataFailure::Tls(failure) => tls_remedy(failure),
        DataFailure::HttpStatus(300..400) => {
            "redirects are not followed, so set path and host to where it leads, or add the code \
             to status"
        }
        DataFailure::HttpStatus(400) => {
            "set host in the check, or type = \"https\" if that port speaks TLS"
        }
        DataFailure::HttpStatus(401 | 403) => {
            "let the source in or set headers in the check, or add the code to status"
        }
        DataFailure::HttpStatus(404 | 421) => "correct the check's path or host",
        DataFailure::HttpStatus(405) => "correct the check's method",
        DataFailure::HttpStatus(_) => {
            "look at the application's log, or add the code to status if it means healthy"
        }
        DataFailure::BodyLacksText | DataFailure::BodyMismatch => {
            "compare the first 64 KiB of the page with the check's body and body_regex"
        }
        DataFailure::Unexpected => "compare what the application answers with the check's expect",
        DataFailure::NotServing(3) | DataFailure::GrpcStatus(5) => {
            "set service to a name that the health service has registered"
        }
        DataFailure::GrpcStatus(12) => "have the server register grpc.health.v1.Health",
        DataFailure::NotServing(_) | DataFailure::GrpcStatus(_) => "look at the application's log",
        DataFailure::Rcode(_) => {
            "set name to one that the server answers for the source, or rcode to this code"
        }
        DataFailure::RecordMissing => "compare the zone with the check's record and answer",
    }
}

fn malformed_remedy(malformed: Malformed) -> &'static str {
    match malformed {
        Malformed::NotHttp => "correct the check's port, or set tls or http2 if that needs them",
        Malformed::NotHttp2 => "turn HTTP/2 on at that port, and set tls if it needs that",
        Malformed::Http2 | Malformed::Flood => "look at the application's log",
        Malformed::DnsTruncated => "ask for a name with fewer records, or check it over TCP",
        Malformed::Grpc | Malformed::Dns => "correct the check's port or type",
        Malformed::HttpHeaders | Malformed::HttpBody => {
            "compare with `curl -v`, and mend the application's answer"
        }
        Malformed::HeadersTooLong | Malformed::TooManySegments => "ask for a shorter answer",
    }
}

fn tls_remedy(failure: TlsFailure) -> &'static str {
    match failure {
        TlsFailure::Expired(_) => "renew the backend's certificate",
        TlsFailure::NotValidBefore(_) => "look at the clocks of this host and of the issuer",
        TlsFailure::WrongName | TlsFailure::Alert(112) => {
            "set server_name in the check to a name that the certificate has"
        }
        TlsFailure::UnknownAuthority => {
            "add its authority to the tls section's ca_file, or have it send its whole chain"
        }
        TlsFailure::BadCertificate => "give the backend a certificate that is meant for a server",
        TlsFailure::Alert(42..=46 | 48 | 116) => {
            "set the tls section's cert_file and key_file to a certificate that the backend accepts"
        }
        TlsFailure::Alert(120) => "have the backend offer the check's version of HTTP by ALPN",
        TlsFailure::NotTls => "correct the check's port, or check it without TLS",
        TlsFailure::Alert(_) | TlsFailure::Handshake => {
            "look at the application's log; it must offer TLS 1.2 or 1.3 with ECDHE and an AEAD \
             cipher, and may need server_name or a client certificate"
        }
    }
}
