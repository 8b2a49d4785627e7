//! `dns` against dnsmasq, over UDP and TCP.

use anyhow::Result;
use evpulse_lab::servers;

use crate::rig::{Case, Rig, tcp, udp};

pub const ZONE: &str = "local=/example/\nhost-record=web.example,198.18.0.80,2001:db8:100::80\n";
pub const ASK_FOR_WEB: &str = "name = 'web.example', record = 'A', answer = '198.18.0.80'";

fn over_both(keys: &str) -> [Case; 2] {
    [udp, tcp].map(|case| case(53, &format!("type = 'dns', {keys}")))
}

#[test]
fn dns_goes_down_for_an_rcode_or_a_wrong_answer_and_up_again() -> Result<()> {
    let mut rig = Rig::new()?;
    let mut dnsmasq = servers::dnsmasq(rig.backend().netns(), ZONE)?;
    rig.check(&over_both(ASK_FOR_WEB))?;
    let moved = ZONE.replace(".80", ".81");
    for (config, reason, detail) in [
        ("local=/example/\n", "rcode", "DNS NXDOMAIN"),
        ("", "rcode", "DNS REFUSED"),
        (
            &moved,
            "body",
            "no record of the answer holds \"198.18.0.80\"",
        ),
    ] {
        dnsmasq.restart_with(config)?;
        rig.wait_all_down(reason, detail)?;
        dnsmasq.restart_with(ZONE)?;
        rig.wait_as_at_first()?;
    }
    Ok(())
}

#[test]
fn dns_goes_down_when_dnsmasq_hangs_or_ends_and_up_again() -> Result<()> {
    let mut rig = Rig::new()?;
    let mut dnsmasq = servers::dnsmasq(rig.backend().netns(), ZONE)?;
    rig.check(&over_both(ASK_FOR_WEB))?;
    rig.survive_outages(&mut dnsmasq)
}

#[test]
fn each_kind_of_record_can_be_asked_for() -> Result<()> {
    let mut rig = Rig::new()?;
    let records = "cname=www.example,web.example\nmx-host=example,mail.example\n\
                   srv-host=_http._tcp.example,web.example,80\ntxt-record=state.example,ready\n";
    let _dnsmasq = servers::dnsmasq(rig.backend().netns(), &format!("{ZONE}{records}"))?;
    let questions = [
        ("web.example", "AAAA", "2001:db8:100:0::80"),
        ("www.example", "CNAME", "web.example"),
        ("www.example", "A", "198.18.0.80"),
        ("example", "MX", "mail.example"),
        ("_http._tcp.example", "SRV", "web.example"),
        ("state.example", "TXT", "ready"),
        ("80.0.18.198.in-addr.arpa", "PTR", "web.example"),
    ];
    let ask = |(name, record, answer)| {
        over_both(&format!(
            "name = '{name}', record = '{record}', answer = '{answer}'"
        ))
    };
    let mut cases = questions.map(ask).concat();
    cases.extend(over_both("name = 'absent.example', rcode = 'NXDOMAIN'"));
    // The default is the root's SOA, which a server with no upstream refuses.
    cases.extend(over_both("rcode = 'REFUSED'"));
    cases.push(udp(53, "type = 'dns'").down("rcode", "DNS REFUSED"));
    rig.timing = "interval = '2s', retry = '50ms', rise = 1, fall = 1";
    rig.check(&cases)
}
