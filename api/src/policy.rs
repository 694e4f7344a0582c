//! The admission policy that denies kubelets write access to taintsync's Node annotations.
//!
//! A kubelet may write its own Node's annotations. By listing an administrator's taint as managed, it could make the
//! controller remove that taint.

use serde_json::{Value, json};

use crate::names::{GROUP, MANAGED_TAINTS_SUFFIX};

/// The ValidatingAdmissionPolicy and its binding.
pub fn manifests() -> [Value; 2] {
    manifests_for(GROUP)
}

/// The ValidatingAdmissionPolicy and its binding for the annotations under a domain of your own, such as
/// `example.com`. They are named after it, so they can be installed beside taintsync's, and the API server refuses
/// them unless it is a DNS name.
pub fn manifests_for(domain: &str) -> [Value; 2] {
    let name = if domain == GROUP { "taintsync-node-annotations".into() } else { format!("node-annotations.{domain}") };
    let annotations = |object| {
        format!("{object} != null && has({object}.metadata.annotations) ? {object}.metadata.annotations : {{}}")
    };
    let all_kept = |from, to| {
        format!(
            "variables.{from}.all(k, !(k.startsWith('{domain}/') || k.endsWith('{MANAGED_TAINTS_SUFFIX}')) || \
             (k in variables.{to} && variables.{to}[k] == variables.{from}[k]))"
        )
    };
    let policy = json!({
        "failurePolicy": "Fail",
        // This is one atomic field. With its defaults spelt out, two tools can apply it without a conflict.
        "matchConstraints": {
            "matchPolicy": "Equivalent",
            "namespaceSelector": {},
            "objectSelector": {},
            "resourceRules": [{
                "apiGroups": [""],
                "apiVersions": ["v1"],
                "operations": ["CREATE", "UPDATE"],
                // A status update can change annotations too.
                "resources": ["nodes", "nodes/status"],
                "scope": "*",
            }],
        },
        "matchConditions": [{"name": "kubelet", "expression": "'system:nodes' in request.userInfo.groups"}],
        "variables": [
            {"name": "before", "expression": annotations("oldObject")},
            {"name": "after", "expression": annotations("object")},
        ],
        "validations": [{
            "expression": format!("{} && {}", all_kept("before", "after"), all_kept("after", "before")),
            "message": format!("a kubelet may not set, change or remove the annotations {domain}/* and *{MANAGED_TAINTS_SUFFIX}"),
            "reason": "Forbidden",
        }],
    });
    let binding = json!({"policyName": name, "validationActions": ["Deny"]});
    [("ValidatingAdmissionPolicy", policy), ("ValidatingAdmissionPolicyBinding", binding)].map(|(kind, spec)| {
        json!({"apiVersion": "admissionregistration.k8s.io/v1", "kind": kind, "metadata": {"name": name}, "spec": spec})
    })
}
