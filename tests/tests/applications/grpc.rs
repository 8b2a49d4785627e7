//! `grpc` against grpcio's health service.

use anyhow::Result;
use evpulse_lab::servers::{GrpcHealth, Nginx};

use crate::rig::{Case, Rig, Verdict, tcp, tls};

/// The same `keys` with TLS and without, each on a kept connection and on fresh ones.
fn in_every_way(keys: &str) -> Vec<Case> {
    let both = |reuse| {
        let keys = format!("type = 'grpc', reuse = {reuse}, {keys}");
        let verified = format!("{keys}, tls = 'lab'");
        [
            tcp(GrpcHealth::PORT, &keys),
            tls(GrpcHealth::TLS_PORT, &verified),
        ]
    };
    [false, true].map(both).concat()
}

fn start(rig: &Rig) -> Result<GrpcHealth> {
    GrpcHealth::start(rig.backend().netns(), &rig.certificates, "server")
}

#[test]
fn grpc_follows_the_status_of_its_service() -> Result<()> {
    let mut rig = Rig::new()?;
    let mut health = start(&rig)?;
    let unknown = |case: Case| case.down("not-serving", "gRPC status NOT_FOUND");
    let cases = in_every_way("service = 'shop.Cart'")
        .into_iter()
        .map(unknown);
    rig.check(&cases.collect::<Vec<_>>())?;
    for status in ["NOT_SERVING", "UNKNOWN"] {
        health.set("shop.Cart", status)?;
        rig.wait_all_down("not-serving", &format!("gRPC health {status}"))?;
        health.set("shop.Cart", "SERVING")?;
        rig.wait_by_transport(|_| Verdict::Up)?;
    }
    Ok(())
}

#[test]
fn grpc_goes_down_when_the_server_hangs_or_ends_and_up_again() -> Result<()> {
    let mut rig = Rig::new()?;
    let mut health = start(&rig)?;
    rig.check(&in_every_way("service = ''"))?;
    rig.survive_outages(&mut health.server)
}

#[test]
fn grpc_passes_through_nginx_and_fails_at_a_plain_web_server() -> Result<()> {
    let mut rig = Rig::new()?;
    let _health = start(&rig)?;
    let proxy = Nginx::listen(82, "http2");
    let proxy = format!(
        "server {{ {proxy} location / {{ grpc_pass 127.0.0.1:{}; }} }}",
        GrpcHealth::PORT
    );
    let _nginx = Nginx::start(
        rig.backend().netns(),
        &(rig.site("return 200 'ready';") + &proxy),
    )?;
    rig.check(&[
        tcp(82, "type = 'grpc'"),
        tcp(80, "type = 'grpc'").down("protocol", "the backend does not speak HTTP/2"),
        tcp(81, "type = 'grpc'").down(
            "protocol",
            "the answer is not that of a gRPC health service",
        ),
        tls(GrpcHealth::TLS_PORT, "type = 'grpc', tls = true"),
        tls(
            GrpcHealth::TLS_PORT,
            "type = 'grpc', tls = 'lab', server_name = 'other.example'",
        )
        .down("tls", "the certificate is for another name"),
    ])
}
