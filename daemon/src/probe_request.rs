//! Reading what `evpulse probe` or the API asks for, by the rules of the config.

use evpulse_config::read_check;
use evpulse_engine::node::ProbeRequest;
use evpulse_engine::{Check, Protocol};
use serde_json::json;

use crate::failure::Failure;
use crate::schema::ProbeQuery;

pub fn read(query: &ProbeQuery) -> Result<ProbeRequest, Failure> {
    let json = match (&query.check, query.kind) {
        (Some(_), Some(_)) => {
            return Err(Failure::malformed("give type or check, and not both"));
        }
        (Some(json), None) => json.clone(),
        (None, kind) => json!({ "type": kind }).to_string(),
    };
    let check = read_check(&json, query.protocol.unwrap_or(Protocol::Tcp)).map_err(|errors| {
        let problems = errors.problems.iter().map(|it| match &it.help {
            Some(help) => format!("{} ({help})", it.message),
            None => it.message.clone(),
        });
        let problems = problems.collect::<Vec<_>>().join("; ");
        Failure::malformed(format!("the check is not valid: {problems}"))
    })?;
    if check != Check::new(check.kind.clone(), Check::default().interval) {
        return Err(Failure::malformed(
            "a probe's check cannot have port, interval, timeout, retry, rise, fall or max_age; \
             give the port with the address, and the interval and timeout to the probe itself",
        ));
    }
    Ok(ProbeRequest {
        vni: query.vni,
        backend: query.backend,
        kind: check.kind,
        count: query.count.map(|it| it.get().into()),
        interval_ms: query.interval_ms,
        timeout_ms: query.timeout_ms,
    })
}
