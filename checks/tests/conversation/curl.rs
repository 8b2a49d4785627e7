//! Whatever answer the installed curl accepts is accepted, with the same status and body.

use std::io::{BufRead, BufReader, Write};
use std::net::TcpListener;
use std::process::{Command, Stdio};

use evpulse_engine::StatusCodes;

use crate::*;

const STATUS_LINES: &[&[u8]] = &[
    b"HTTP/1.1 200 OK",
    b"HTTP/1.0 404 Not Found",
    b"HTTP/1.1 200",
    b"HTTP/1.1 200 ",
    b"HTTP/1.1 200OK",
    b"HTTP/1.1   201   Created  ",
    b"HTTP/1.1\t200\tOK",
    b"HTTP/1.1 200 \xe9t\xe9 \x01\x7f",
    b"HTTP/1.1 200 O\rK",
    b"HTTP/1.1 999 Odd",
    b"HTTP/1.1 2000 OK",
    b"HTTP/1.1 20 OK",
    b"HTTP/1.2 200 OK",
    b"HTTP/2 200",
    b"HTTP/2.0 200 OK",
    b"HTTP/3 200",
    b"HTTP/1 200 OK",
    b"http/1.1 200 OK",
    b" HTTP/1.1 200 OK",
    b"\r\nHTTP/1.1 200 OK",
    b"ICY 200 OK",
    b"HTTP/1.1 100 Continue\r\n\r\nHTTP/1.1 200 OK",
    b"HTTP/1.1 103 Hints\nLink: </a>\n\nHTTP/1.1 102 Wait\r\n\r\nHTTP/1.1 503 Busy",
];

const HEADERS: &[&[u8]] = &[
    b"A:b",
    b"A:",
    b": b",
    b"A : b",
    b"A b: c",
    b"A\xff(): \xfe\x01\x7f",
    b"A: b\rc",
    b"A: b\0c",
    b"no colon",
    b" A: b",
    b"A: b\r\n c\r\n\td",
    b"A: b\r\n \r\nC: d",
    b"A: b\r\n Content-Length: 1",
    b"A b: c\r\n d",
    b"Content-Length: 5",
    b"content-LENGTH:\t005  ",
    b"Content-Length: 5\r\nContent-Length: 5",
    b"Content-Length: 2\r\nContent-Length: 5",
    b"Content-Length: 5, 5",
    b"Content-Length: +5",
    b"Content-Length: 5 bytes",
    b"Content-Length: 3",
    b"Content-Length: 0",
    b"Content-Length : 3",
    b"Content-Length: five",
    b"Content-Length:",
    b"Content-Length: 99999999999999999999999",
    b"Transfer-Encoding: identity",
    b"Content-Encoding: gzip",
    b"Connection: upgrade\r\nUpgrade: h2c",
];

const CHUNKED_HEADERS: &[&[u8]] = &[
    b"Transfer-Encoding: chunked",
    b"transfer-encoding:CHUNKED ",
    b"Transfer-Encoding: identity, chunked",
    b"Transfer-Encoding: chunked\r\nTransfer-Encoding: chunked",
    b"Transfer-Encoding: chunked\r\nContent-Length: 2",
    b"Content-Length: 2\r\nTransfer-Encoding: chunked",
];

const CHUNKS: &[&[u8]] = &[
    b"2\r\nhe\r\n3\r\nllo\r\n0\r\n\r\n",
    b"5\nhello\n0\n\n",
    b"A\r\nhellohello\r\nb\r\nhello hello\r\n000\r\n\r\n",
    b"0000000000000005\r\nhello\r\n0\r\n\r\n",
    b"5;a=b;c=\"d\"\r\nhello\r\n0;e\r\n\r\n",
    b"5  \r\nhello\r\n0 \r\n\r\n",
    b"5 junk\r\nhello junk\r\n0\r\n\r\n",
    b"5\r\nhello\r\n0\r\nA: b\r\nC: d\r\n\r\n",
    b"5\r\nhello\r\n0\r\nA: b\n\n",
    b"5\r\nhello\r\n0\r\n\r\nmore",
    b"5\r\nhello\r\n0\r\n",
    b"5\r\nhello\r\n",
    b" 5\r\nhello\r\n0\r\n\r\n",
    b"0\r\n\r\n",
];

fn answers() -> Vec<Vec<u8>> {
    let ok =
        |headers: &[u8], body: &[u8]| [b"HTTP/1.1 200 OK\r\n", headers, b"\r\n\r\n", body].concat();
    let mut answers = vec![
        b"HTTP/1.0 200 OK\n\nhello".into(),
        b"HTTP/1.1 200 OK\nA: b\r\nContent-Length: 5\n\r\nhello".into(),
        b"HTTP/1.1 200 OK\r\nA: b\r\r\n\r\r\nhello".into(),
        b"HTTP/1.1 204 None\r\nContent-Length: 5\r\n\r\n".into(),
        b"HTTP/1.1 304 Same\r\nTransfer-Encoding: chunked\r\n\r\n".into(),
        b"HTTP/1.0 200 OK\r\nTransfer-Encoding: chunked\r\n\r\n1\r\na\r\n0\r\n\r\n".into(),
        ok(&[&b"A: b"[..]; 4000].join(&b"\r\n"[..]), b"hello"),
        ok(&[&b"A: "[..], &[b'b'; 90_000]].concat(), b"hello"),
    ];
    let rest = b"\r\nContent-Length: 5\r\n\r\nhello";
    answers.extend(STATUS_LINES.iter().map(|line| [line, &rest[..]].concat()));
    answers.extend(HEADERS.iter().map(|header| ok(header, b"hello")));
    answers.extend(CHUNKED_HEADERS.iter().map(|header| ok(header, CHUNKS[0])));
    answers.extend(CHUNKS.iter().map(|chunks| ok(CHUNKED_HEADERS[0], chunks)));
    for unfinished in [
        "",
        "\n",
        "\r\n",
        "\r\nA: b\r\n",
        "\r\nA: b",
        "\r\nContent-Length: 0\r\n",
    ] {
        answers.push(format!("HTTP/1.1 200 OK{unfinished}").into());
    }
    answers
}

/// The status and the body, if curl accepts the answer.
fn ask_curl(answer: &[u8]) -> Option<(u16, Vec<u8>)> {
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let curl = Command::new("curl")
        .args([
            "--disable",
            "--silent",
            "--noproxy",
            "*",
            "--max-time",
            "60",
        ])
        .args(["--write-out", "%{http_code}"])
        .arg(format!("http://{}/", listener.local_addr().unwrap()))
        .stdout(Stdio::piped())
        .spawn()
        .expect("curl is missing; run scripts/install-deps");
    let (mut stream, _) = listener.accept().unwrap();
    (BufReader::new(&stream).lines()).find(|line| line.as_ref().unwrap().is_empty());
    // curl may give up before it has read it all.
    let _ = stream.write_all(answer);
    drop(stream);
    let output = curl.wait_with_output().unwrap();
    let (body, status) = output.stdout.split_last_chunk::<3>().unwrap();
    let status = str::from_utf8(status).unwrap().parse().unwrap();
    output.status.success().then(|| (status, body.into()))
}

#[test]
fn every_answer_that_curl_accepts_is_read_as_curl_reads_it() {
    let (answers, mut accepted, mut differences) = (answers(), 0, Vec::new());
    for answer in &answers {
        let Some((status, body)) = ask_curl(answer) else {
            continue;
        };
        accepted += 1;
        let exactly: String = body.iter().map(|byte| format!("\\x{byte:02x}")).collect();
        let check = http(|it| {
            it.status = StatusCodes::from_iter([status..=status]);
            it.body_regex = Some(format!("(?-u)^{exactly}$"));
        });
        for size in [1, 3, answer.len()] {
            let mut conversation = start(&check);
            (answer.chunks(size)).for_each(|piece| conversation.receive(piece));
            conversation.peer_closed();
            let ours = outcome(&mut conversation);
            if ours != PASSED {
                let (answer, body) = (answer.escape_ascii(), body.escape_ascii());
                differences.push(format!("{answer}: curl has {status} {body}, we {ours:?}"));
                break;
            }
        }
    }
    assert!(differences.is_empty(), "{}", differences.join("\n"));
    assert!(
        accepted > answers.len() / 2,
        "curl accepted only {accepted}"
    );
}
