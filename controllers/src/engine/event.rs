use chrono::{DateTime, Utc};
use k8s_openapi::{
    api::core::v1::{self as core, EventSource, ObjectReference},
    apimachinery::pkg::apis::meta::v1::ObjectMeta,
};
use taintsync_api::v1beta2::Reason;
use taintsync_core::{
    model::{Cause, NodeView},
    support::time,
};

use crate::watched::{CachedObject, ServedKind};

const MAX_MESSAGE_BYTES: usize = 1024;

/// A Kubernetes Event that has not been created yet.
#[derive(Clone, Debug, PartialEq)]
pub struct Event {
    api_version: &'static str,
    kind: &'static str,
    namespace: Option<String>,
    name: String,
    uid: String,
    is_warning: bool,
    reason: String,
    message: String,
}

impl Event {
    pub(super) fn for_pod(namespace: &str, name: &str, uid: &str, reason: &str, mut message: String) -> Self {
        message.truncate(message.floor_char_boundary(MAX_MESSAGE_BYTES));
        let (namespace, name, uid, reason) = (Some(namespace.into()), name.into(), uid.into(), reason.into());
        Self { api_version: "v1", kind: "Pod", namespace, name, uid, is_warning: false, reason, message }
    }

    pub(super) fn for_node(node: &NodeView, reason: &str, message: String) -> Self {
        Self { kind: "Node", namespace: None, ..Self::for_pod("", &node.name, &node.uid, reason, message) }
    }

    pub(super) fn for_declaration(served: ServedKind, namespace: &str, object: &CachedObject, cause: &Cause) -> Self {
        let (id, reason) = (&object.declaration.id, cause.reason());
        let message = if *cause == Cause::InSync { "the Nodes are as declared".into() } else { cause.to_string() };
        Self {
            api_version: served.api_version,
            kind: id.origin.kind_name(id.kind),
            is_warning: !matches!(
                reason,
                Reason::Applied | Reason::RollingOut | Reason::WaitingForNode | Reason::Paused
            ),
            ..Self::for_pod(namespace, &id.name, &object.uid, &reason.to_string(), message)
        }
    }

    pub(super) fn into_warning(self) -> Self {
        Self { is_warning: true, ..self }
    }

    /// Returns true if it belongs in the management cluster, and false for the Nodes' cluster.
    pub(crate) fn is_for_declaration(&self) -> bool {
        self.api_version != "v1"
    }

    pub(crate) fn to_kubernetes(&self, now: DateTime<Utc>) -> core::Event {
        let namespace = Some(self.namespace.as_deref().unwrap_or("default").into());
        core::Event {
            metadata: ObjectMeta { generate_name: Some("taintsync-".into()), namespace, ..ObjectMeta::default() },
            involved_object: ObjectReference {
                api_version: Some(self.api_version.into()),
                kind: Some(self.kind.into()),
                namespace: self.namespace.clone(),
                name: Some(self.name.clone()),
                uid: Some(self.uid.clone()),
                ..ObjectReference::default()
            },
            type_: Some(if self.is_warning { "Warning" } else { "Normal" }.into()),
            reason: Some(self.reason.clone()),
            message: Some(self.message.clone()),
            source: Some(EventSource { component: Some("taintsync".into()), host: None }),
            first_timestamp: Some(time::to_kubernetes(now)),
            last_timestamp: Some(time::to_kubernetes(now)),
            count: Some(1),
            ..core::Event::default()
        }
    }
}
