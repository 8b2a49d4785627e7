//! `expect` against Redis over TCP, and against dnsmasq over UDP.

use anyhow::{Result, ensure};
use evpulse_lab::servers;

use crate::dns::ZONE;
use crate::rig::{Rig, tcp, tls, udp};

const PING: &str = r#"type = 'expect', send = "PING\r\n", expect = '^\+PONG'"#;
/// `PING` and `+PONG`.
const PING_IN_HEX: &str = "type = 'expect', send_hex = '50494e470d0a', expect_hex = '2b504f4e47'";
/// A DNS query for the address of web.example, and 198.18.0.80.
const QUERY_IN_HEX: &str = "type = 'expect', expect_hex = 'c6120050', \
    send_hex = '12340100000100000000000003776562076578616d706c650000010001'";

/// Has Redis listen for TLS on port 6380 too, where a client needs a certificate.
fn with_tls(rig: &Rig) -> String {
    let [ca, certificate] = ["ca", "server"].map(|name| rig.certificates.certificate(name));
    let key = rig.certificates.key("server");
    format!(
        "tls-port 6380\ntls-ca-cert-file {ca:?}\ntls-cert-file {certificate:?}\ntls-key-file {key:?}\n"
    )
}

#[test]
fn expect_goes_down_when_redis_answers_something_else_and_up_again() -> Result<()> {
    let mut rig = Rig::new()?;
    let mut redis = servers::redis(rig.backend().netns(), "")?;
    for (keys, detail) in [
        (PING, r#"the answer does not match "^\\+PONG""#),
        (PING_IN_HEX, r#"the answer lacks the bytes "2b504f4e47""#),
    ] {
        rig.check(&[tcp(6379, keys)])?;
        // Redis answers -NOAUTH, and keeps the connection open.
        redis.restart_with("requirepass only-for-the-lab\n")?;
        rig.wait_all_down("body", detail)?;
        redis.restart_with("")?;
        rig.wait_as_at_first()?;
        rig.daemon.stop()?;
    }
    Ok(())
}

#[test]
fn expect_goes_down_when_redis_hangs_or_ends_and_up_again() -> Result<()> {
    let mut rig = Rig::new()?;
    let mut redis = servers::redis(rig.backend().netns(), &with_tls(&rig))?;
    rig.check(&[
        tcp(6379, PING),
        tls(6380, &format!("{PING}, tls = 'mutual'")),
    ])?;
    rig.survive_outages(&mut redis)
}

#[test]
fn redis_takes_a_password_and_asks_for_a_client_certificate() -> Result<()> {
    let mut rig = Rig::new()?;
    let config = with_tls(&rig) + "requirepass only-for-the-lab\n";
    let _redis = servers::redis(rig.backend().netns(), &config)?;
    let keys = r#"type = 'expect', send = "AUTH only-for-the-lab\r\nPING\r\n", expect = '\+PONG'"#;
    rig.check(&[
        tcp(6379, keys),
        tls(6380, &format!("{keys}, tls = 'mutual'")),
        tls(6380, &format!("{keys}, tls = 'lab'")).down("tls", "TLS alert certificate_required"),
    ])?;
    ensure!(!rig.daemon.log().contains("only-for-the-lab"));
    Ok(())
}

#[test]
fn expect_over_udp_goes_down_for_each_reason_and_up_again() -> Result<()> {
    let mut rig = Rig::new()?;
    let mut dnsmasq = servers::dnsmasq(rig.backend().netns(), ZONE)?;
    rig.check(&[udp(53, QUERY_IN_HEX)])?;
    dnsmasq.restart_with(&ZONE.replace(".80", ".81"))?;
    rig.wait_all_down("body", r#"the answer lacks the bytes "c6120050""#)?;
    dnsmasq.restart_with(ZONE)?;
    rig.wait_as_at_first()?;
    rig.survive_outages(&mut dnsmasq)
}
