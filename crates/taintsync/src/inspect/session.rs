//! The connection to the management cluster, and the settings of its controller.

use std::collections::BTreeMap;

use anyhow::{Context, Result};
use clap::Args;
use taintsync_api::{names, v1beta2::Reason, validation::is_dns_name};
use taintsync_controllers::{
    Settings,
    client::{ApiClient, Collection},
    inspect::{self, DeclarationObject},
};
use taintsync_core::{
    Problem, decode,
    model::{Declaration, NodeView, Scope},
};

use super::installation::{Installation, detect_outage};
use crate::flags::{ConnectionFlags, RuleFlags};

#[derive(Args)]
pub(crate) struct SessionFlags {
    #[command(flatten)]
    rules: RuleFlags,
    #[command(flatten)]
    connection: ConnectionFlags,
}

pub(crate) struct Session {
    pub(crate) management: ApiClient,
    pub(crate) settings: Settings,
    /// The namespace of the kubeconfig's context.
    pub(crate) namespace: String,
    pub(crate) installation: Option<Installation>,
    /// False while the trusted namespace is only assumed to be the context's.
    is_trusted_namespace_known: bool,
}

impl SessionFlags {
    /// Loads the settings of the controller that serves `namespace`, by default the context's.
    pub(crate) async fn connect(&self, namespace: Option<&str>) -> Result<Session> {
        let (client, flag_settings) = self.rules.connect(&self.connection).await?;
        let own_namespace = client.default_namespace().to_owned();
        let management = ApiClient::new(client, flag_settings.max_in_flight);
        let installation = Installation::find(&management, &self.rules, namespace.unwrap_or(&own_namespace)).await?;
        let rules = self.rules.clone().or(installation.as_ref().map_or_default(|found| found.rules.clone()));
        let mut settings = rules.to_settings(&own_namespace)?;
        settings.workload_clusters = true;
        let is_trusted_namespace_known = rules.trusted_namespace.is_some();
        Ok(Session { management, settings, namespace: own_namespace, installation, is_trusted_namespace_known })
    }
}

impl Session {
    pub(crate) fn needs_owner_annotations(&self) -> bool {
        !self.is_trusted_namespace_known && self.settings.local_scope().is_some()
    }

    /// If no controller was found, trusts the namespace in the owner annotation of most Nodes.
    pub(crate) fn infer_trusted_namespace(&mut self, nodes: &[NodeView]) {
        self.trust_most_frequent(nodes.iter().filter_map(|node| node.managed.annotation(names::OWNER)));
    }

    pub(crate) fn trust_most_frequent<'a>(&mut self, namespaces: impl Iterator<Item = &'a str>) {
        if self.is_trusted_namespace_known {
            return;
        }
        let mut counts = BTreeMap::<_, usize>::new();
        for namespace in namespaces {
            *counts.entry(namespace).or_default() += 1;
        }
        let valid = counts.into_iter().filter(|(namespace, _)| is_dns_name(namespace));
        if let Some((namespace, _)) = valid.max_by_key(|(_, counts)| *counts) {
            (self.settings.trusted_namespace, self.is_trusted_namespace_known) = (namespace.into(), true);
        }
    }

    pub(crate) async fn detect_outage(&self) -> Option<String> {
        detect_outage(&self.management, self.installation.as_ref(), &self.settings.trusted_namespace).await
    }

    pub(crate) fn resolve_scope(&self, cluster: Option<&str>, namespace: Option<&str>) -> Result<Scope> {
        let Some(cluster) = cluster else {
            return self.settings.local_scope().context("in this mode Nodes are in workload clusters; pass --cluster");
        };
        Ok(Scope { namespace: namespace.unwrap_or(&self.namespace).into(), cluster_name: Some(cluster.into()) })
    }

    pub(crate) async fn get_cluster_client(&self, scope: &Scope) -> Result<ApiClient> {
        let Some(name) = &scope.cluster_name else { return Ok(self.management.clone()) };
        let client = inspect::connect(&self.management, &scope.namespace, name).await;
        let client = client.with_context(|| format!("cannot reach cluster {scope}"))?;
        Ok(ApiClient::new(client, self.settings.max_in_flight))
    }

    pub(crate) async fn list_declarations(
        &self,
        namespace: &str,
        node: Option<&NodeView>,
    ) -> Result<Vec<DeclarationObject>> {
        let objects = inspect::list_declarations(&self.management, &self.settings, Some(namespace), node).await;
        objects.context("cannot list the declarations")
    }

    pub(crate) fn decode(&self, found: &DeclarationObject) -> (Scope, Declaration) {
        decode::decode_declaration(self.settings.mode, found.origin, found.kind, &found.object)
    }
}

pub(crate) async fn list_nodes(client: &ApiClient) -> Result<Vec<NodeView>> {
    Ok(client.list(&Collection::nodes(), None, Some).await.context("cannot list Nodes")?.items)
}

/// Returns `TaintsApplied` if it describes the object's current generation.
pub(crate) fn read_condition(object: &decode::RawObject) -> Option<Problem> {
    let status = object.status();
    let lists =
        [&status["conditions"], &status["v1beta2"]["conditions"]].into_iter().filter_map(|list| list.as_array());
    let condition = lists.flatten().find(|condition| condition["type"] == names::TAINTS_APPLIED)?;
    let reason = serde_json::from_value(condition["reason"].clone()).ok()?;
    (condition["observedGeneration"] == object.metadata.generation)
        .then(|| Problem::new(reason, condition["message"].as_str().unwrap_or_default()))
}

/// Returns true for a failure that only the controller can observe.
pub(crate) fn is_controller_failure(reason: Reason) -> bool {
    matches!(reason, Reason::FeatureDisabled | Reason::ClusterUnreachable | Reason::WriteRefused | Reason::Contested)
}
