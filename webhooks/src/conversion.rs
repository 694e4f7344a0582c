//! The conversion webhook.

use serde::{Deserialize, Serialize};
use serde_json::{
    Value, json,
    value::{RawValue, to_raw_value},
};
use taintsync_api::conversion::convert_json;

use crate::review::{BadReview, Review};

/// Objects stay text except while each is converted, since a list can hold thousands.
#[derive(Deserialize)]
struct Request<'a> {
    uid: String,
    #[serde(rename = "desiredAPIVersion")]
    desired_api_version: String,
    #[serde(borrow)]
    objects: Vec<&'a RawValue>,
}

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
struct ConversionReview {
    api_version: &'static str,
    kind: &'static str,
    response: Response,
}

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
struct Response {
    uid: String,
    result: Value,
    converted_objects: Vec<Box<RawValue>>,
}

/// Answers the JSON of a `ConversionReview`.
pub fn review(body: &[u8]) -> Result<Vec<u8>, BadReview> {
    let request = serde_json::from_slice::<Review<Request<'_>>>(body)?.request;
    let converted = request.objects.iter().map(|object| convert_object(object, &request.desired_api_version)).collect();
    let (result, converted_objects) = match converted {
        Ok(objects) => (json!({"status": "Success"}), objects),
        Err(message) => (json!({"status": "Failure", "message": message}), Vec::new()),
    };
    let response = Response { uid: request.uid, result, converted_objects };
    Ok(serde_json::to_vec(&ConversionReview {
        api_version: "apiextensions.k8s.io/v1",
        kind: "ConversionReview",
        response,
    })?)
}

fn convert_object(object: &RawValue, api_version: &str) -> Result<Box<RawValue>, String> {
    let mut object: Value = serde_json::from_str(object.get()).map_err(|error| error.to_string())?;
    convert_json(&mut object, api_version)
        .map_err(|error| format!("object {}: {error}", object["metadata"]["name"]))?;
    to_raw_value(&object).map_err(|error| error.to_string())
}
