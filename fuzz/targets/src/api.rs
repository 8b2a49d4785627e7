//! What a client sends to the API. An input is a word for the route, a newline, and then the body
//! or the query.

use axum::extract::Query;
use axum::http::Uri;
use evpulse::api::{ProbeQuery, Selector, StatusQuery};
use evpulse::config::{ConfigErrors, Document, Kind, Spec};
use evpulse::store::Drains;
use serde::de::DeserializeOwned;

use crate::config::{RUNNING, run, show};

pub fn request(input: &[u8]) -> bool {
    let written = |kind, body| write(kind, body).map_err(show).is_ok();
    match crate::split(input) {
        (b"tenant", body) => written(Some(Kind::Tenant), body),
        (b"pool", body) => written(Some(Kind::Pool), body),
        (b"apply", body) => written(None, body),
        (b"status", text) => query::<StatusQuery>(text).is_some(),
        (b"probe", text) => query::<ProbeQuery>(text).is_some(),
        (b"drain", text) => query::<Selector>(text).is_some_and(|it| it.find(&RUNNING.1).is_ok()),
        _ => false,
    }
}

fn query<T: DeserializeOwned>(text: &[u8]) -> Option<T> {
    let uri = Uri::try_from([b"/?", text.trim_ascii_end()].concat()).ok()?;
    Some(Query::try_from_uri(&uri).ok()?.0)
}

fn write(kind: Option<Kind>, body: &[u8]) -> Result<(), ConfigErrors> {
    let (outline, config) = &*RUNNING;
    let origin = Document::label("stored".into());
    let running = || outline.specs(config, |_, _| Some(&origin));
    let incoming = outline.read(kind, &Document::new("request", body.into())?, running)?;
    let (outline, config) = outline.assemble([running()?, incoming].concat())?;
    run(&config, &Drains::new(), &[]);

    // What was acknowledged must come back the same after a restart.
    let restore = |spec: Spec| Spec::restore(spec.key().0, &spec.json(), &origin);
    let stored = outline.specs(&config, |_, _| Some(&origin));
    let restored = stored.and_then(|specs| specs.into_iter().map(restore).collect());
    let restarted = restored.and_then(|specs| outline.assemble(specs));
    assert_eq!(restarted.map(|it| it.1), Ok(config));
    Ok(())
}
