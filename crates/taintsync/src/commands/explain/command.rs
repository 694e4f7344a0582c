use anyhow::{Context, Result, bail};
use clap::Args;
use k8s_openapi::api::core::v1::Pod;
use taintsync_api::names::PENDING_TAINT;
use taintsync_controllers::client::{ApiClient, Collection};
use taintsync_core::model::{NodeView, PodView, Scope};

use super::{node::explain_node, pod::explain_pod};
use crate::{
    inspect::{Cluster, Session, SessionFlags, list_nodes},
    output::OutputFlags,
};

#[derive(Args)]
pub(crate) struct Explain {
    /// The name of the Node
    #[arg(required_unless_present = "pod")]
    node: Option<String>,
    /// Say which taints keep this Pod off the Node, or with no Node, off each
    #[arg(long, value_name = "NAMESPACE/NAME")]
    pod: Option<String>,
    /// The workload cluster that the Node or the Pod is in
    #[arg(long, value_name = "NAME")]
    cluster: Option<String>,
    /// The namespace of that cluster [default: the context's]
    #[arg(short, long, value_name = "NAME", requires = "cluster")]
    namespace: Option<String>,
    #[command(flatten)]
    format: OutputFlags,
    #[command(flatten)]
    session_flags: SessionFlags,
}

impl Explain {
    pub(crate) async fn execute(self) -> Result<()> {
        let mut session = self.session_flags.connect(self.namespace.as_deref()).await?;
        let client = session.get_cluster_client(&self.resolve_scope(&session)?).await?;
        let pod = self.read_pod(&client).await?;
        let node = self.read_node(&client).await?;
        // A pending Node's state depends on where its Pods could be scheduled, which needs all Nodes.
        let single_node = node.as_ref().filter(|node| !node.managed.has_taint_key(PENDING_TAINT));
        let nodes =
            async { if let Some(node) = single_node { Ok(vec![node.clone()]) } else { list_nodes(&client).await } };
        let (nodes, objects) = if self.cluster.is_none() && session.needs_owner_annotations() {
            let nodes = nodes.await?;
            session.infer_trusted_namespace(&nodes);
            (nodes, session.list_declarations(&self.resolve_scope(&session)?.namespace, single_node).await?)
        } else {
            let scope = self.resolve_scope(&session)?;
            tokio::try_join!(nodes, session.list_declarations(&scope.namespace, single_node))?
        };
        let mut cluster = Cluster::fetch(&session, &self.resolve_scope(&session)?, client).await?;
        cluster.add_objects(&session, &objects);
        cluster.add_nodes(nodes);
        match (node, pod) {
            (Some(node), pod) => {
                cluster.index.insert_node(node.clone());
                self.format.print(&explain_node(&session, &cluster, &objects, &node, pod.as_ref()).await)
            }
            (None, pod) => self.format.print(&explain_pod(&cluster, &pod.context("name a Node or a Pod")?).await),
        }
    }

    fn resolve_scope(&self, session: &Session) -> Result<Scope> {
        session.resolve_scope(self.cluster.as_deref(), self.namespace.as_deref())
    }

    async fn read_node(&self, client: &ApiClient) -> Result<Option<NodeView>> {
        let Some(name) = self.node.as_ref().map(|name| name.trim_prefix("node/")) else { return Ok(None) };
        let node = client.get::<NodeView>(&Collection::nodes(), name).await.context("cannot read the Node")?;
        let node = node.filter(|node| !name.is_empty() && *node.name == *name);
        node.map(Some).with_context(|| format!("there is no Node {name}"))
    }

    async fn read_pod(&self, client: &ApiClient) -> Result<Option<PodView>> {
        let Some(pod) = &self.pod else { return Ok(None) };
        let Some((namespace, name)) = pod.split_once('/').filter(|(_, name)| !name.is_empty()) else {
            bail!("write --pod as NAMESPACE/NAME")
        };
        let found = client.get(&Collection::of::<Pod>(Some(namespace)), name).await.context("cannot read the Pod")?;
        found.map(Some).with_context(|| format!("there is no Pod {pod}"))
    }
}
