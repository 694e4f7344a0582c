//! The CRDs, generated from the types.

use k8s_openapi::apiextensions_apiserver::pkg::apis::apiextensions::v1::{
    CustomResourceColumnDefinition, CustomResourceConversion, CustomResourceDefinition, JSON, JSONSchemaProps,
    JSONSchemaPropsOrArray, SelectableField, WebhookClientConfig, WebhookConversion,
};
use kube::{CustomResourceExt, ResourceExt};
use serde_json::json;

use crate::{kind::Kind, reserved, v1beta1, v1beta2};

/// The CRD with v1beta2 alone, which needs no webhook.
pub fn crd(kind: Kind) -> CustomResourceDefinition {
    let mut crd = match kind {
        Kind::Machine => v1beta2::Machine::crd(),
        Kind::MachineSet => v1beta2::MachineSet::crd(),
        Kind::MachineDeployment => v1beta2::MachineDeployment::crd(),
        Kind::MachinePool => v1beta2::MachinePool::crd(),
    };
    // This shows the kind to `clusterctl move`. Its move label belongs on single objects: here, it would also take the
    // declarations for the management cluster's own Nodes.
    crd.labels_mut().insert("clusterctl.cluster.x-k8s.io".into(), String::new());
    crd.spec.names.categories = Some(vec!["taintsync".into()]);
    crd.spec.versions[0].additional_printer_columns = Some(build_printer_columns(kind));
    let selectable: &[&str] = match kind {
        Kind::Machine => &[".spec.nodeName", ".spec.providerID", ".spec.clusterName"],
        _ => &[".spec.clusterName"],
    };
    crd.spec.versions[0].selectable_fields =
        Some(selectable.iter().map(|&path| SelectableField { json_path: path.into() }).collect());
    // Flux and Helm take an object with no observedGeneration for done, even before the controller has seen it.
    if let Some(status) = find_field_schema(&mut crd, &["status"]) {
        status.default = Some(JSON(json!({"observedGeneration": -1})));
    }
    // A Machine may have this key under a label, which CEL cannot see. A group never may.
    if kind != Kind::Machine
        && let Some(key) = find_field_schema(&mut crd, &["spec", "template", "spec", "taints", "key"])
        && let Ok(rule) = serde_json::from_value(reserved::build_control_plane_rule())
    {
        key.x_kubernetes_validations.get_or_insert_default().push(rule);
    }
    crd
}

/// The CRD with both versions, converted by the webhook at `client_config`.
pub fn crd_with_conversion(kind: Kind, client_config: WebhookClientConfig) -> CustomResourceDefinition {
    let old = match kind {
        Kind::Machine => v1beta1::Machine::crd(),
        Kind::MachineSet => v1beta1::MachineSet::crd(),
        Kind::MachineDeployment => v1beta1::MachineDeployment::crd(),
        Kind::MachinePool => v1beta1::MachinePool::crd(),
    };
    let mut crd = crd(kind);
    for mut version in old.spec.versions {
        version.storage = false;
        crd.spec.versions.push(version);
    }
    crd.spec.conversion = Some(CustomResourceConversion {
        strategy: "Webhook".into(),
        webhook: Some(WebhookConversion {
            client_config: Some(client_config),
            conversion_review_versions: vec!["v1".into()],
        }),
    });
    crd
}

pub(crate) fn build_spec_schema(kind: Kind) -> JSONSchemaProps {
    find_field_schema(&mut crd(kind), &["spec"]).map_or_default(std::mem::take)
}

/// Descends into the items of each list on `path`.
fn find_field_schema<'a>(crd: &'a mut CustomResourceDefinition, path: &[&str]) -> Option<&'a mut JSONSchemaProps> {
    let root = crd.spec.versions[0].schema.as_mut()?.open_api_v3_schema.as_mut()?;
    path.iter().try_fold(root, |parent, name| match &mut parent.items {
        Some(JSONSchemaPropsOrArray::Schema(item)) => item.properties.as_mut()?.get_mut(*name),
        _ => parent.properties.as_mut()?.get_mut(*name),
    })
}

fn build_printer_columns(kind: Kind) -> Vec<CustomResourceColumnDefinition> {
    let column = |name: &str, type_: &str, json_path: &str| CustomResourceColumnDefinition {
        name: name.into(),
        type_: type_.into(),
        json_path: json_path.into(),
        ..Default::default()
    };
    let wide = |column| CustomResourceColumnDefinition { priority: Some(1), ..column };
    let condition = |field| format!(r#".status.conditions[?(@.type=="TaintsApplied")].{field}"#);
    let mut columns = match kind {
        Kind::Machine => vec![column("Node", "string", ".status.nodeRef.name")],
        _ => {
            vec![column("Nodes", "integer", ".status.nodes"), column("Up-to-date", "integer", ".status.upToDateNodes")]
        }
    };
    columns.extend([
        column("Applied", "string", &condition("status")),
        column("Reason", "string", &condition("reason")),
        column("Age", "date", ".metadata.creationTimestamp"),
        wide(column("Cluster", "string", ".spec.clusterName")),
        wide(column("Message", "string", &condition("message"))),
    ]);
    columns
}
