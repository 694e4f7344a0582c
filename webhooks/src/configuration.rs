//! The objects that register the webhooks with the API server.

use serde_json::{Value, json};
use taintsync_api::{Kind, crd, names::GROUP};

/// The name of the `ValidatingWebhookConfiguration`.
pub const NAME: &str = "taintsync";
/// The path of the validating webhook.
pub const VALIDATE: &str = "/validate";
/// The path of the conversion webhook.
pub const CONVERT: &str = "/convert";

fn build_validating_configuration(client_config: &Value) -> Value {
    json!({
        "apiVersion": "admissionregistration.k8s.io/v1",
        "kind": "ValidatingWebhookConfiguration",
        "metadata": {"name": NAME},
        "webhooks": [{
            "name": format!("validate.{GROUP}"),
            "admissionReviewVersions": ["v1"],
            "clientConfig": client_config,
            // The controller checks again, and an invalid declaration freezes its Nodes.
            "failurePolicy": "Ignore",
            "matchPolicy": "Equivalent",
            "sideEffects": "None",
            "timeoutSeconds": 5,
            "rules": [{
                "apiGroups": [GROUP],
                "apiVersions": ["v1beta2"],
                "operations": ["CREATE", "UPDATE"],
                "resources": Kind::ALL.map(Kind::plural),
                "scope": "Namespaced",
            }],
        }],
    })
}

/// The CRDs with both versions, and then the `ValidatingWebhookConfiguration`. `client_config` tells the API server
/// how to reach a path.
pub fn with_webhooks(client_config: impl Fn(&str) -> Value) -> serde_json::Result<Vec<Value>> {
    let crd = |kind| Ok(json!(crd::crd_with_conversion(kind, serde_json::from_value(client_config(CONVERT))?)));
    Kind::ALL.into_iter().map(crd).chain([Ok(build_validating_configuration(&client_config(VALIDATE)))]).collect()
}
