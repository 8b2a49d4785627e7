//! From the bytes that a config was saved as to its text.

use std::sync::Arc;

use crate::document::Document;
use crate::error::{ConfigErrors, Fault, Problems};
use crate::limits::MAX_CONFIG_BYTES;

impl Document {
    /// Takes TOML or JSON, in UTF-8 or, with a byte order mark, UTF-16. Messages call it `name`.
    pub fn new(name: impl Into<String>, bytes: Vec<u8>) -> Result<Arc<Self>, ConfigErrors> {
        let problems = Problems::default();
        let document = Self::decode(name.into(), bytes, &problems);
        problems.finish(document)
    }

    pub(crate) fn decode(name: String, bytes: Vec<u8>, problems: &Problems) -> Option<Arc<Self>> {
        if bytes.len() > MAX_CONFIG_BYTES {
            problems.in_file(&name, too_large());
            return None;
        }
        let (text, _, damaged) = encoding_rs::UTF_8.decode(&bytes);
        // A file that was converted twice has two marks, and one from an old Mac has no line feeds.
        let text = text.trim_start_matches('\u{feff}');
        let document = Self {
            name,
            text: match text.contains('\n') {
                true => text.to_owned(),
                false => text.replace('\r', "\n"),
            },
            has_text: true,
        };
        if damaged {
            let at = document.text.find(char::REPLACEMENT_CHARACTER).unwrap_or(0);
            let fault = Fault::new("this is not UTF-8 text").help("save the file as UTF-8");
            problems.at(&document, (at..at + 1).into(), fault);
            return None;
        }
        Some(Arc::new(document))
    }
}

pub(crate) fn too_large() -> Fault {
    let limit = MAX_CONFIG_BYTES >> 20;
    Fault::new(format!(
        "the config is larger than {limit} MiB, which is the limit for all its files together"
    ))
}
