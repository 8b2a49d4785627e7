//! docs/openapi.json against the daemon. The other tests check each answer that they get.

use std::collections::BTreeSet;
use std::fs;
use std::sync::LazyLock;

use anyhow::{Context, Result, bail, ensure};
use evpulse_lab::Lab;
use serde_json::{Value, json};

use crate::{api, repository};

static DOCUMENT: LazyLock<Value> = LazyLock::new(|| {
    let text = fs::read_to_string(repository("docs/openapi.json")).unwrap();
    serde_json::from_str(&text).unwrap()
});

fn entries(value: &Value) -> impl Iterator<Item = (&String, &Value)> {
    value.as_object().into_iter().flatten()
}

fn items(value: &Value) -> impl Iterator<Item = &Value> {
    value.as_array().into_iter().flatten()
}

fn resolved(value: &Value) -> &Value {
    match value["$ref"].as_str() {
        Some(path) => DOCUMENT.pointer(&path[1..]).expect(path),
        None => value,
    }
}

pub fn check(request: &str, code: u16, media_type: &str, body: &Value) -> Result<()> {
    let (method, target) = request.split_once(' ').context("no method")?;
    let path = target.split('?').next().unwrap_or_default();
    let (_, operations) = entries(&DOCUMENT["paths"])
        .find(|(known, _)| match known.strip_suffix("{name}") {
            Some(prefix) => path.starts_with(prefix),
            None => *known == path,
        })
        .context("the path is not documented")?;
    let response = resolved(&operations[method.to_lowercase()]["responses"][code.to_string()]);
    let schema = response["content"][media_type].get("schema");
    conforms(body, schema.context("that answer is not documented")?)
}

/// One of the choices of `parent`, with the properties that all of them have.
fn with_common_properties(choice: &Value, parent: &Value) -> Value {
    let mut choice = resolved(choice).clone();
    for (name, schema) in entries(&parent["properties"]) {
        choice["properties"][name] = schema.clone();
    }
    let required = items(&choice["required"]).chain(items(&parent["required"]));
    choice["required"] = required.cloned().collect();
    choice
}

/// Stricter than JSON Schema: an object that lists properties has no others.
fn conforms(value: &Value, schema: &Value) -> Result<()> {
    let schema = resolved(schema);
    if let Some(choices) = schema.get("oneOf").or(schema.get("anyOf")) {
        let conforms_to = |choice| conforms(value, &with_common_properties(choice, schema));
        let outcomes: Vec<_> = items(choices).map(conforms_to).collect();
        let fits = outcomes.iter().filter(|outcome| outcome.is_ok()).count();
        ensure!(fits == 1, "{fits} of the choices fit: {outcomes:#?}");
        return Ok(());
    }
    let kind = json!(match value {
        Value::Null => "null",
        Value::Bool(_) => "boolean",
        Value::Number(number) if number.is_u64() => "integer",
        Value::Number(_) => "number",
        Value::String(_) => "string",
        Value::Array(_) => "array",
        Value::Object(_) => "object",
    });
    let fits = match schema.get("enum") {
        Some(words) => items(words).any(|word| word == value),
        None if schema.get("const").is_some() => schema["const"] == *value,
        None => schema["type"] == kind || items(&schema["type"]).any(|it| *it == kind),
    };
    ensure!(fits, "{value} is not {schema}");
    for key in items(&schema["required"]).filter_map(Value::as_str) {
        ensure!(value.get(key).is_some(), "{key} is missing");
    }
    for (key, field) in entries(value) {
        match (
            schema["properties"].get(key),
            &schema["additionalProperties"],
        ) {
            (None, Value::Bool(true)) => {}
            (None, Value::Null) => bail!("{key} is not documented"),
            (Some(schema), _) | (None, schema) => {
                conforms(field, schema).with_context(|| format!("in {key}"))?;
            }
        }
    }
    items(value).try_for_each(|item| conforms(item, &schema["items"]))
}

#[test]
fn an_answer_that_differs_from_the_document_is_noticed() {
    let health = |body| check("GET /healthz", 200, "application/json", &body).is_ok();
    assert!(health(json!({"healthy": true, "progress_age_ms": 1})));
    assert!(!health(json!({"healthy": true})));
    assert!(!health(json!({"healthy": 1, "progress_age_ms": 1})));
    assert!(!health(
        json!({"healthy": true, "progress_age_ms": 1, "more": 1})
    ));
}

#[test]
fn the_document_has_exactly_the_methods_and_parameters_that_each_path_takes() -> Result<()> {
    let lab = Lab::simulated()?;
    let daemon = lab.host(1).start_daemon("version = 1")?;
    for (path, operations) in entries(&DOCUMENT["paths"]) {
        for method in ["get", "put", "post", "delete"] {
            let target = path.replace("{name}", "x");
            let request = format!("{} {target}?nonsense=1", method.to_uppercase());
            let answer = api::open(&daemon, &request, "")?;
            let Some(operation) = operations.get(method) else {
                assert_eq!(answer.code, 405, "{request}");
                continue;
            };
            // The refusal quotes the parameter, and then those that there are.
            let refusal = answer.expect(400)?["error"].to_string();
            let taken: BTreeSet<_> = refusal.split('`').skip(3).step_by(2).collect();
            let parameters = items(&operation["parameters"]).map(resolved);
            let documented = parameters.filter(|it| it["in"] == "query");
            let documented = documented.filter_map(|it| it["name"].as_str());
            assert_eq!(taken, documented.collect(), "{request}");
        }
    }
    Ok(())
}
