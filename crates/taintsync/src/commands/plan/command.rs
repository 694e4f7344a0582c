use std::process::ExitCode;

use anyhow::{Result, anyhow};
use clap::{Args, ValueEnum};
use taintsync_core::model::{NodeView, Scope};

use super::{
    comparison::ClusterPlan,
    forecast::ClusterForecast,
    gate::{Gate, check_gates},
    overlay::{Overlay, OverlayFlags},
    report::PlanReport,
};
use crate::{
    flags::FileFlags,
    inspect::{Cluster, LazyReader, Session, SessionFlags, list_nodes},
    manifest::{check_node, fail_on_errors, read_manifests},
    output,
};

#[derive(Args)]
pub(crate) struct Plan {
    #[command(flatten)]
    files: FileFlags,
    #[command(flatten)]
    overlay: OverlayFlags,
    /// Exit with 3 if the files would cause one of these
    #[arg(long, value_name = "WHAT", value_delimiter = ',')]
    fail_on: Vec<Gate>,
    /// How to print the report
    #[arg(short, long, value_name = "FORMAT", default_value = "text")]
    output: OutputFormat,
    #[command(flatten)]
    session_flags: SessionFlags,
}

#[derive(Clone, Copy, ValueEnum)]
enum OutputFormat {
    Text,
    Json,
    Markdown,
}

impl Plan {
    pub(crate) async fn execute(self) -> Result<ExitCode> {
        let mut manifests = read_manifests(&self.files.files)?;
        // With `--prune`, empty input is valid: the last file of a directory may have been deleted.
        if !self.overlay.prune && manifests.nodes.is_empty() {
            manifests.require_declarations().map_err(|error| anyhow!("{error}, and no document of kind Node"))?;
        }
        for node in &manifests.nodes {
            manifests.errors.extend(check_node(&node.value).into_iter().map(|error| node.to_input_error(error)));
        }
        fail_on_errors(&manifests.errors)?;

        let mut named = manifests.documents.iter().filter_map(|(_, each)| each.value["metadata"]["namespace"].as_str());
        let mut session =
            self.session_flags.connect(self.overlay.namespace.as_deref().or_else(|| named.next())).await?;
        // A failure here is an error only if the plan needs the Nodes.
        let mut local_nodes =
            if session.needs_owner_annotations() { list_nodes(&session.management).await.ok() } else { None };
        session.infer_trusted_namespace(local_nodes.as_deref().unwrap_or_default());

        let overlay = Overlay::build(&session, &manifests, &self.overlay).await?;
        let (mut clusters, mut resumed) = (Vec::new(), Vec::new());
        for scope in overlay.list_scopes() {
            let nodes = if scope.cluster_name.is_none() { local_nodes.take() } else { None };
            let (plan, resumed_plan) = plan_cluster(&session, &overlay, scope, nodes, !self.fail_on.is_empty()).await?;
            clusters.push(plan);
            resumed.extend(resumed_plan);
        }
        let failures = check_gates(&self.fail_on, &clusters, &resumed);
        let (pruned, unlisted) =
            if self.overlay.prune { (overlay.unlisted, Vec::new()) } else { (Vec::new(), overlay.unlisted) };
        let report = PlanReport { clusters, pruned, unlisted, failures };
        match self.output {
            OutputFormat::Text => output::print_text(&report)?,
            OutputFormat::Json => output::print_json(&report)?,
            OutputFormat::Markdown => output::print(&report.format_markdown())?,
        }
        let has_changes = report.clusters.iter().any(|cluster| !cluster.nodes.is_empty());
        Ok(if report.failures.is_empty() { u8::from(has_changes) } else { 3 }.into())
    }
}

/// A pause only defers changes, and no gate runs when it ends. So if `is_gated` and anything is paused, this also
/// returns the plan with everything resumed.
async fn plan_cluster(
    session: &Session,
    overlay: &Overlay<'_>,
    scope: &Scope,
    nodes: Option<Vec<NodeView>>,
    is_gated: bool,
) -> Result<(ClusterPlan, Option<ClusterPlan>)> {
    let client = session.get_cluster_client(scope).await?;
    let nodes = async { if let Some(nodes) = nodes { Ok(nodes) } else { list_nodes(&client).await } };
    let (mut stored, nodes) = tokio::try_join!(Cluster::fetch(session, scope, client.clone()), nodes)?;
    overlay.add_stored(&mut stored);
    stored.add_nodes(nodes);
    let mut planned = stored.clone();
    let changed = overlay.apply(&mut planned)?;

    let mut lazy_reader = LazyReader::new(&client);
    let installation = if scope.cluster_name.is_none() { session.installation.as_ref() } else { None };
    let mut compare = async |stored: &Cluster, planned: &Cluster| {
        let before = ClusterForecast::new(stored, &mut lazy_reader).await;
        let after = ClusterForecast::new(planned, &mut lazy_reader).await;
        lazy_reader.evaluate(|reader| ClusterPlan::new(&before, &after, &changed, installation, reader)).await
    };
    let plan = compare(&stored, &planned).await;
    let resumed_plan = if is_gated && planned.resume() {
        stored.resume();
        Some(compare(&stored, &planned).await)
    } else {
        None
    };
    lazy_reader.check_errors()?;
    Ok((plan, resumed_plan))
}
