//! The options of `evpulse probe` that are keys of a check. The config's reader judges their values.

use serde_json::{Map, Value, json};

#[derive(Debug, clap::Args)]
#[command(next_help_heading = "Checks that carry data")]
pub struct CheckArgs {
    /// The Host header, which is also the default of --server-name
    #[arg(long, value_name = "NAME")]
    host: Option<String>,
    /// A header to send; it can be repeated
    #[arg(short = 'H', long, value_name = "NAME: VALUE")]
    header: Vec<String>,
    /// The HTTP statuses that pass, such as 200,204 or 2xx [default: 200-399]
    #[arg(long, value_name = "CODES")]
    status: Option<String>,
    /// Text that the body must contain
    #[arg(long, value_name = "TEXT")]
    body: Option<String>,
    /// Speak HTTP/2
    #[arg(long)]
    http2: bool,
    /// Use TLS, and verify by the daemon's section [tls.NAME]; with `true`, verify nothing
    #[arg(long, value_name = "NAME")]
    tls: Option<String>,
    /// The name for SNI and for verifying
    #[arg(long, value_name = "NAME")]
    server_name: Option<String>,
    /// Text to send to ADDRESS:PORT
    #[arg(long, value_name = "TEXT", allow_hyphen_values = true)]
    send: Option<String>,
    /// A regular expression that the answer of ADDRESS:PORT must match
    #[arg(long, value_name = "REGEX", allow_hyphen_values = true)]
    expect: Option<String>,
    /// Further keys of a check, such as '{"method": "HEAD", "proxy_protocol": "v2"}'
    #[arg(long, value_name = "JSON")]
    check: Option<String>,
}

impl CheckArgs {
    /// Adds the options to `keys`. No error repeats a value, since it may be a password.
    pub fn add_to(&self, keys: &mut Map<String, Value>) -> Result<(), String> {
        let mut headers = Map::new();
        for header in &self.header {
            let (name, value) = (header.split_once(':')).ok_or("write --header 'NAME: VALUE'")?;
            add(&mut headers, name, value.into())?;
        }
        let options = json!({
            "host": self.host,
            "headers": (!headers.is_empty()).then_some(headers),
            "status": self.status,
            "body": self.body,
            "http2": self.http2.then_some(true),
            "tls": self.tls,
            "server_name": self.server_name,
            "send": self.send,
            "expect": self.expect,
        });
        let further = serde_json::from_str(self.check.as_deref().unwrap_or("{}"));
        let further: Value = further.map_err(|error| format!("--check is not JSON: {error}"))?;
        for object in [options, further] {
            let Value::Object(object) = object else {
                return Err("--check takes one JSON object".into());
            };
            for (key, value) in object.into_iter().filter(|it| !it.1.is_null()) {
                add(keys, &key, value)?;
            }
        }
        let expect_keys = ["send", "send_hex", "expect", "expect_hex"];
        if expect_keys.iter().any(|&key| keys.contains_key(key)) {
            keys.entry("type").or_insert("expect".into());
        }
        Ok(())
    }
}

pub fn add(keys: &mut Map<String, Value>, key: &str, value: Value) -> Result<(), String> {
    match keys.insert(key.to_owned(), value) {
        Some(_) => Err(format!("{key:?} is given twice; give it once")),
        None => Ok(()),
    }
}
