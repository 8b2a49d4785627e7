//! The OpenAPI document, made from the routes and their types.

use schemars::generate::SchemaSettings;
use schemars::transform::RecursiveTransform;
use schemars::{Schema, SchemaGenerator};
use serde_json::{Map, Value, json};

use super::failure::{MAX_BODY_BYTES, status_code};
use super::route::{JSON, Route};
use super::routes;
use crate::failure::Cause;
use crate::schema::ErrorBody;

/// The text of docs/openapi.json.
pub fn openapi() -> String {
    let mut settings = SchemaSettings::draft2020_12().with_transform(RecursiveTransform(simplify));
    settings.definitions_path = "/components/schemas".into();
    let mut generators = Generators {
        requests: settings.clone().for_deserialize().into_generator(),
        answers: settings.for_serialize().into_generator(),
    };
    let mut document = json!({
        "openapi": "3.1.0",
        "info": {
            "title": "evpulse",
            "version": "1",
            "description": "Served on RUN_DIR/api.sock, and read-only at [http] listen. See api.md.",
        },
    });
    let error = generators.answers.subschema_for::<ErrorBody>();
    for route in routes::all() {
        let method = route.method.as_str().to_lowercase();
        document["paths"][&route.path][method] = generators.operation(&route);
        for cause in route.failures {
            document["components"]["responses"][status_code(cause).as_str()] =
                json!({"description": meaning(cause), "content": {JSON: {"schema": error}}});
        }
    }
    let mut schemas = generators.requests.take_definitions(true);
    schemas.extend(generators.answers.take_definitions(true));
    document["components"]["schemas"] = schemas.into();
    format!("{document:#}\n")
}

/// Puts a schema into the form that generators of clients handle best.
fn simplify(schema: &mut Schema) {
    if let Some(Value::String(description)) = schema.get_mut("description") {
        *description = description.replace('\n', " ");
    }
    if let Some(words) = schema.get("oneOf").and_then(keywords) {
        schema.remove("oneOf");
        schema.insert("type".into(), "string".into());
        schema.insert("enum".into(), words.into());
    }
    // A field that may be left out is never null.
    let required = schema.get("required").cloned().unwrap_or(json!([]));
    let properties = schema.get_mut("properties").and_then(Value::as_object_mut);
    for (name, property) in properties.into_iter().flatten() {
        if !items(&required).any(|it| it == name) {
            remove_null(property);
        }
    }
}

fn items(array: &Value) -> impl Iterator<Item = &Value> {
    array.as_array().into_iter().flatten()
}

/// The words of an enum. schemars makes a choice of each variant that has a doc comment.
fn keywords(choices: &Value) -> Option<Vec<Value>> {
    let mut words = Vec::new();
    for choice in items(choices) {
        match choice.get("const") {
            Some(word) => words.push(word.clone()),
            None => words.extend(items(choice.get("enum")?).cloned()),
        }
    }
    Some(words)
}

/// Turns the schema of an `Option` into that of its content.
fn remove_null(property: &mut Value) {
    let Value::Object(property) = property else {
        return;
    };
    property.remove("default");
    if let Some(Value::Array(types)) = property.get("type") {
        property["type"] = types[0].clone();
    }
    if let Some(choices) = property.remove("anyOf") {
        property.extend(choices[0].as_object().cloned().unwrap_or_default());
    }
}

fn meaning(cause: Cause) -> String {
    match cause {
        Cause::Malformed => "A parameter is wrong".into(),
        Cause::TooLarge => format!("The body is over {} MiB", MAX_BODY_BYTES >> 20),
        Cause::ReadOnly => "The listener or the object is read-only".into(),
        Cause::NotFound => "There is no such object".into(),
        Cause::WrongMethod => "The path does not take this method".into(),
        Cause::Conflict => "It conflicts with what is there".into(),
        Cause::InvalidConfig => "The config would not be valid".into(),
        Cause::TooManyClients => {
            "Too many probes are running, or too many clients read events".into()
        }
        Cause::Unavailable => "The daemon is stopping or stalled".into(),
        Cause::Storage => "It could not be stored".into(),
    }
}

/// A field that may be null is optional in a request, and always present in an answer.
struct Generators {
    requests: SchemaGenerator,
    answers: SchemaGenerator,
}

impl Generators {
    fn operation(&mut self, route: &Route) -> Value {
        let schema = (route.success.schema)(&mut self.answers);
        let content: Map<_, _> = (route.success.media_types.iter())
            .map(|&media_type| (media_type.to_owned(), json!({"schema": schema})))
            .collect();
        let mut operation = json!({
            "operationId": route.id,
            "summary": route.summary,
            "parameters": self.parameters(route),
            "responses": {"200": {"description": route.success.description, "content": content}},
        });
        for code in route.failures.iter().copied().map(status_code) {
            let code = code.as_str();
            operation["responses"][code] =
                json!({"$ref": format!("#/components/responses/{code}")});
        }
        if let Some(body) = route.body {
            let content =
                json!({JSON: {"schema": body(&mut self.requests)}, "application/toml": {}});
            operation["requestBody"] = json!({"required": true, "content": content});
        }
        operation
    }

    fn parameters(&mut self, route: &Route) -> Vec<Value> {
        let name =
            json!({"name": "name", "in": "path", "required": true, "schema": {"type": "string"}});
        let mut parameters = Vec::from_iter(route.path.ends_with("{name}").then_some(name));
        let Some(mut query) = route.query.map(|query| query(&mut self.requests)) else {
            return parameters;
        };
        simplify(&mut query);
        let query = query.to_value();
        for (name, mut schema) in query["properties"].as_object().cloned().unwrap_or_default() {
            let description = schema
                .as_object_mut()
                .and_then(|it| it.remove("description"));
            parameters.push(json!({
                "name": name,
                "in": "query",
                "required": items(&query["required"]).any(|it| *it == name),
                "description": description,
                "schema": schema,
            }));
        }
        parameters
    }
}

#[cfg(test)]
mod tests {
    #[test]
    fn the_document_in_the_docs_is_current() {
        assert!(
            super::openapi() == include_str!("../../../docs/openapi.json"),
            "run `cargo run --example openapi > docs/openapi.json`"
        );
    }
}
