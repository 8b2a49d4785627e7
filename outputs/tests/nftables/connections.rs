//! What conntrack and NAT do to a balanced connection once it has its backend.

use std::io::Read;
use std::net::{TcpListener, TcpStream};

use anyhow::Result;
use evpulse_lab::{Family, WAIT_TIMEOUT};

use crate::rig::*;

/// Of two sequence numbers half the space apart, one is beyond any window.
const GARBLE_TWO_ANSWERS: &str = "table inet garble {
    chain output {
        type filter hook output priority 0
        tcp sport 80 tcp flags psh numgen inc mod 1000 == 0 tcp sequence set 1 accept
        tcp sport 80 tcp flags psh numgen inc mod 1000 == 0 tcp sequence set 2147483649 accept
    }
}";

#[test]
fn a_reply_outside_the_window_draws_no_reset_even_after_a_restart() -> Result<()> {
    let mut rig = Rig::new()?;
    rig.route_replies()?;
    let backend = rig.backends[0].netns().clone();
    for masquerade in [true, false] {
        let mut config = web();
        config.host.outputs.nftables = Some(evpulse_config::Nftables { masquerade });
        rig.reconcile(&serving(&config, &[(11, 1)]))?;
        let connections = Family::BOTH.map(|family| rig.client.open(frontend(family, 1)));
        rig.balancer = Balancer::new();
        rig.reconcile(&serving(&config, &[(12, 1)]))?;
        for connection in connections {
            backend.nft(GARBLE_TWO_ANSWERS)?;
            assert_eq!(connection?.request()?, "b11");
            backend.nft("delete table inet garble")?;
        }
    }
    Ok(())
}

#[test]
fn a_connection_to_a_backend_that_only_replies_through_this_host_is_unharmed() -> Result<()> {
    let mut rig = Rig::new()?;
    rig.route_replies()?;
    rig.reconcile(&serving(&web(), &[(11, 1)]))?;
    rig.serves(&["b11"])?;
    // To conntrack, this is as if the client's packets took another way.
    rig.host().nft(
        "table inet detour {
             chain prerouting { type filter hook prerouting priority -400; tcp dport 80 notrack; }
         }",
    )?;
    let backend = &rig.backends[0];
    for family in Family::BOTH {
        let address = backend.address(family, 80);
        assert_eq!(rig.client.request(address)?, "b11");

        // Here the first packet after the handshake is the backend's FIN.
        backend.stop(address)?;
        let listener = backend.netns().enter(|| Ok(TcpListener::bind(address)?))?;
        let connect = || Ok(TcpStream::connect_timeout(&address, WAIT_TIMEOUT)?);
        let mut stream = rig.client.netns().enter(connect)?;
        drop(listener.accept()?);
        stream.set_read_timeout(Some(WAIT_TIMEOUT))?;
        assert_eq!(stream.read(&mut [0])?, 0);
    }
    Ok(())
}

#[test]
fn masquerade_draws_a_port_instead_of_keeping_the_clients() -> Result<()> {
    let mut rig = Rig::new()?;
    rig.reconcile(&serving(&web(), &[(11, 1)]))?;
    let backend = &rig.backends[0];
    for family in Family::BOTH {
        let address = backend.address(family, 80);
        backend.stop(address)?;
        let listener = backend.netns().enter(|| Ok(TcpListener::bind(address)?))?;
        let keeps_its_port = || {
            let stream = TcpStream::connect_timeout(&frontend(family, 1), WAIT_TIMEOUT)?;
            Ok(stream.local_addr()?.port() == listener.accept()?.1.port())
        };
        let kept = (0..3).map(|_| rig.client.netns().enter(keeps_its_port));
        assert!(kept.collect::<Result<Vec<_>>>()?.contains(&false));
    }
    Ok(())
}
