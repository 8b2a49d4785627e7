use ::http::{HeaderMap, Response};
use evpulse_engine::GrpcCheck;

use crate::http2_server::*;
use crate::*;

const HEAD: [(&str, &str); 2] = [
    (":status", "200"),
    ("content-type", "application/grpc+proto"),
];
const SERVING: &[u8] = b"\0\0\0\0\x02\x08\x01";

fn check(service: &str, reuse: bool) -> DataCheck {
    let service = service.into();
    DataCheck::plain(Application::Grpc(GrpcCheck { service, reuse }))
}

fn call(body: &[u8], status: &str) -> Vec<u8> {
    let trailers = headers(END_STREAM, &[("grpc-status", status)]);
    script(&[headers(0, &HEAD), frame(DATA, 0, 1, body), trailers])
}

#[test]
fn the_health_service_is_called_again_on_a_kept_connection() {
    let mut client = try_start(&check("shop", true), ipv6()).unwrap();
    let mut server = Server::new(&mut client);
    for _ in 0..3 {
        let (mut request, mut respond) = server.accept(&mut client);
        assert_eq!(request.method(), "POST");
        assert_eq!(
            request.uri(),
            "http://[fd00::1]:8080/grpc.health.v1.Health/Check"
        );
        assert_eq!(request.headers()["te"], "trailers");
        assert_eq!(request.headers()["content-type"], "application/grpc");
        let message = poll(request.body_mut().data()).unwrap().unwrap().unwrap();
        assert_eq!(message[..], *b"\0\0\0\0\x06\x0a\x04shop");

        let head = Response::builder().header("content-type", "application/grpc");
        let mut stream = (respond.send_response(head.body(()).unwrap(), false)).unwrap();
        stream.send_data(SERVING.into(), false).unwrap();
        let status = ("grpc-status".parse().unwrap(), 0.into());
        stream
            .send_trailers(HeaderMap::from_iter([status]))
            .unwrap();
        server.talk(&mut client);
        assert_eq!(outcome(&mut client), KEPT);
        client.ask_again();
    }
}

#[test]
fn only_serving_with_a_status_of_ok_passes() {
    let not_grpc = malformed(Malformed::Grpc);
    let only = |fields: &[_]| script(&[headers(END_STREAM, fields)]);
    let no_trailers = script(&[headers(0, &HEAD), frame(DATA, END_STREAM, 1, SERVING)]);
    let then_reset = [call(SERVING, "0"), frame(RST_STREAM, 0, 1, &[0; 4])].concat();
    for (answer, expected) in [
        (call(SERVING, "0"), PASSED),
        (then_reset, PASSED),
        (call(b"\0\0\0\0\x04\x10\x07\x08\x01", "0"), PASSED),
        (
            call(b"\0\0\0\0\x02\x08\x02", "0"),
            failed(DataFailure::NotServing(2)),
        ),
        (call(b"\0\0\0\0\0", "0"), failed(DataFailure::NotServing(0))),
        (
            call(b"\0\0\0\0\x03\x08\x81\x02", "0"),
            failed(DataFailure::NotServing(255)),
        ),
        (call(SERVING, "14"), failed(DataFailure::GrpcStatus(14))),
        (
            only(&[HEAD[0], HEAD[1], ("grpc-status", "5")]),
            failed(DataFailure::GrpcStatus(5)),
        ),
        (
            only(&[(":status", "502")]),
            failed(DataFailure::HttpStatus(502)),
        ),
        (only(&[HEAD[0], ("content-type", "text/html")]), not_grpc),
        (only(&[HEAD[0], HEAD[1], ("grpc-status", "0")]), not_grpc),
        (no_trailers, not_grpc),
        (call(SERVING, "fine"), not_grpc),
        (call(b"\x01\0\0\0\x02\x08\x01", "0"), not_grpc),
        (call(b"\0\0\0\0\x09\x08\x01", "0"), not_grpc),
        (call(b"\0\0\0\0\x01\x08", "0"), not_grpc),
    ] {
        assert_eq!(
            answered(&check("", false), &answer),
            expected,
            "{}",
            answer.escape_ascii()
        );
    }
}

#[test]
fn an_endless_message_is_cut_off() {
    let answer = script(&[headers(0, &HEAD), frame(DATA, 0, 1, &[0; 9000]).repeat(8)]);
    assert_eq!(
        answered(&check("", false), answer),
        refused(Malformed::Grpc)
    );
}
