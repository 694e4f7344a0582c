//! Validates JSON against the CRD's schema: types, required and unknown fields, enums.
//!
//! Decoding would stop at the first of these. Each is reported and given a placeholder, so that checking can go on.

use std::sync::LazyLock;

use k8s_openapi::apiextensions_apiserver::pkg::apis::apiextensions::v1::{
    JSONSchemaProps as Schema, JSONSchemaPropsOrArray, JSONSchemaPropsOrBool,
};
use serde_json::{Map, Value, json};

use super::error::FieldError;
use crate::{
    crd,
    hint::{quote_truncated, suggest_choice},
    kind::Kind,
};

static SPECS: LazyLock<[Schema; 4]> = LazyLock::new(|| Kind::ALL.map(crd::build_spec_schema));

pub(super) fn repair_spec(kind: Kind, spec: &mut Value) -> Vec<FieldError> {
    let mut validator = SchemaValidator { path: "spec".into(), errors: Vec::new() };
    validator.check_value(&SPECS[kind as usize], spec);
    validator.errors
}

pub(super) fn repair_rollout(rollout: &mut Value) -> Vec<FieldError> {
    let mut validator = SchemaValidator { path: "rollout".into(), errors: Vec::new() };
    if let Some(schema) = find_property(&SPECS[Kind::Machine as usize], "rollout") {
        validator.check_value(schema, rollout);
    }
    validator.errors
}

struct SchemaValidator {
    path: String,
    errors: Vec<FieldError>,
}

impl SchemaValidator {
    fn check_value(&mut self, schema: &Schema, value: &mut Value) {
        let message = match (schema.type_.as_deref().unwrap_or_default(), &mut *value) {
            ("object", Value::Object(fields)) => return self.check_fields(schema, fields),
            ("array", Value::Array(items)) if items.is_empty() && schema.min_items.is_some() => {
                "must not be empty; omit the field".into()
            }
            ("array", Value::Array(items)) => return self.check_items(schema, items),
            ("integer", Value::Number(number)) if number.as_i64().is_some_and(|n| i32::try_from(n).is_ok()) => return,
            ("boolean", Value::Bool(_)) => return,
            ("string", Value::String(text))
                if schema.enum_.is_none() || list_enum_values(schema).contains(&&**text) =>
            {
                return;
            }
            ("string", Value::String(text)) => {
                format!("{} is not known; {}", quote_truncated(text), suggest_choice(text, &list_enum_values(schema)))
            }
            (_, Value::Null) => "is required".into(),
            ("string", _) if schema.enum_.is_some() => suggest_choice("", &list_enum_values(schema)),
            // The text is not repeated: YAML has already turned 1.10 into 1.1.
            ("string", Value::Bool(_)) => "is read as a boolean; put it in quotes".into(),
            ("string", Value::Number(_)) => "is read as a number; put it in quotes".into(),
            ("string", _) => "must be a string".into(),
            ("integer", Value::String(text)) if text.parse::<i32>().is_ok() => {
                "must be a number; drop the quotes".into()
            }
            ("integer", _) => "must be an integer".into(),
            ("boolean", _) => "must be true or false, without quotes".into(),
            ("array", _) => "must be a list".into(),
            _ if schema.properties.is_some() => {
                format!("must be a map of the fields {}", list_field_names(schema).join(", "))
            }
            _ => "must be a map".into(),
        };
        self.add_error(message);
        *value = build_placeholder(schema);
    }

    fn check_fields(&mut self, schema: &Schema, fields: &mut Map<String, Value>) {
        // As on the API server, a known field that is null is an absent one.
        fields.retain(|name, value| !value.is_null() || find_property(schema, name).is_none());
        for name in schema.required.iter().flatten() {
            if !fields.contains_key(name) {
                fields.insert(name.clone(), Value::Null);
            }
        }
        fields.retain(|name, value| {
            let property = find_property(schema, name);
            self.with_path_segment(&[".", name], |validator| {
                if let Some(property) = property {
                    validator.check_value(property, value);
                } else {
                    let parent = validator.path.strip_suffix(name.as_str()).unwrap_or_default();
                    let hint = find_nested_field(schema, name).map(|path| format!("it belongs at {parent}{path}"));
                    let hint = hint.unwrap_or_else(|| suggest_choice(name, &list_field_names(schema)));
                    validator.add_error(format!("unknown field; {hint}"));
                }
            });
            property.is_some()
        });
    }

    fn check_items(&mut self, schema: &Schema, items: &mut [Value]) {
        let Some(JSONSchemaPropsOrArray::Schema(schema)) = &schema.items else { return };
        for (index, item) in items.iter_mut().enumerate() {
            self.with_path_segment(&["[", &index.to_string(), "]"], |validator| validator.check_value(schema, item));
        }
    }

    fn with_path_segment(&mut self, segment: &[&str], check: impl FnOnce(&mut Self)) {
        let length = self.path.len();
        self.path.extend(segment.iter().copied());
        check(self);
        self.path.truncate(length);
    }

    fn add_error(&mut self, message: String) {
        self.errors.push(FieldError::new(self.path.clone(), message));
    }
}

fn find_property<'a>(schema: &'a Schema, name: &str) -> Option<&'a Schema> {
    match &schema.additional_properties {
        Some(JSONSchemaPropsOrBool::Schema(any)) => Some(any),
        _ => schema.properties.as_ref()?.get(name),
    }
}

fn list_field_names(schema: &Schema) -> Vec<&str> {
    schema.properties.iter().flatten().map(|(name, _)| name.as_str()).collect()
}

/// Finds `name` in a nested object, for a field that is not indented far enough.
fn find_nested_field(schema: &Schema, name: &str) -> Option<String> {
    let mut children = schema.properties.iter().flatten();
    children.find_map(|(own, child)| {
        if own == name { Some(own.clone()) } else { Some(format!("{own}.{}", find_nested_field(child, name)?)) }
    })
}

fn list_enum_values(schema: &Schema) -> Vec<&str> {
    schema.enum_.iter().flatten().filter_map(|choice| choice.0.as_str()).collect()
}

fn build_placeholder(schema: &Schema) -> Value {
    match schema.type_.as_deref() {
        Some("string") => list_enum_values(schema).first().copied().unwrap_or_default().into(),
        Some("integer") => json!(1),
        Some("boolean") => json!(false),
        Some("array") => json!([]),
        _ => {
            let required = schema.required.iter().flatten();
            required.filter_map(|name| Some((name.clone(), build_placeholder(find_property(schema, name)?)))).collect()
        }
    }
}
