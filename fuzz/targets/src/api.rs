//! What a client sends to the API. An input is a word for the route, a newline, and then the body
//! or the query.

use axum::extract::Query;
use axum::http::Uri;
use evpulse::schema::{ProbeQuery, Selector, StatusQuery};
use evpulse::state::objects::Drains;
use evpulse_config::{ConfigErrors, Document, Kind, Spec};
use evpulse_engine::Origin;
use serde::de::DeserializeOwned;

use crate::config::{catalog, run, show, small};

pub fn request(input: &[u8]) -> bool {
    let written = |kind, body| write(kind, body).map_err(show).is_ok();
    match crate::split(input) {
        (b"tenant", body) => written(Some(Kind::Tenant), body),
        (b"pool", body) => written(Some(Kind::Pool), body),
        (b"apply", body) => written(None, body),
        (b"status", text) => query::<StatusQuery>(text).is_some(),
        (b"probe", text) => query::<ProbeQuery>(text).is_some(),
        (b"drain", text) => query::<Selector>(text).is_some_and(|it| {
            small()
                .pools
                .iter()
                .any(|pool| !it.backends_in(pool).is_empty())
        }),
        _ => false,
    }
}

fn query<T: DeserializeOwned>(text: &[u8]) -> Option<T> {
    let uri = Uri::try_from([b"/?", text.trim_ascii_end()].concat()).ok()?;
    Some(Query::try_from_uri(&uri).ok()?.0)
}

fn write(kind: Option<Kind>, body: &[u8]) -> Result<(), ConfigErrors> {
    let mut running = catalog(Vec::new())?;
    let mut incoming = running.read(kind, &Document::new("request", body.into())?)?;
    // The API refuses to replace an object of the file before it gets this far.
    incoming.retain(|it| running.origin(it.key().0, &it.key().1) != Some(Origin::File));
    let proposal = running.propose(incoming)?;
    running.commit(proposal);
    run(&running.config(), &Drains::new(), &[]);

    // What was acknowledged must come back the same after a restart.
    let origin = Document::label("stored".into());
    let restore = |spec: Spec| Ok(Spec::restore(spec.key().0, &spec.json(), &origin)?.object);
    let restored: Result<_, ConfigErrors> = running.stored().map(restore).collect();
    assert_eq!(
        restored.and_then(catalog).map(|it| it.config()),
        Ok(running.config())
    );
    Ok(())
}
