use serde::Deserialize;
use serde_json::{Value, value::RawValue};

use crate::model::Metadata;

/// An object of any kind. Only its metadata is decoded eagerly, so that one malformed object cannot fail a list.
#[derive(Clone, Debug, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct RawObject {
    #[serde(default)]
    pub api_version: String,
    pub metadata: Metadata<Box<RawValue>>,
    spec: Option<Box<RawValue>>,
    status: Option<Box<RawValue>>,
}

impl RawObject {
    pub fn spec(&self) -> Value {
        parse_or_null(self.spec.as_deref())
    }

    pub fn set_spec(&mut self, spec: &Value) {
        self.spec = serde_json::value::to_raw_value(spec).ok();
    }

    pub fn managed_fields(&self) -> Value {
        parse_or_null(self.metadata.managed_fields.as_deref())
    }

    pub fn status(&self) -> Value {
        parse_or_null(self.status.as_deref())
    }
}

fn parse_or_null(raw: Option<&RawValue>) -> Value {
    raw.and_then(|raw| raw.get().parse().ok()).unwrap_or_default()
}
