//! A lifecycle controller on kube-runtime. A `ServerGroup` keeps a number of `Server`s, and replaces them when its
//! template changes. `taints.rs` delegates its taints to taintsync.
//!
//! ```text
//! cargo run --example lifecycle -- manifests | kubectl apply -f -
//! cargo run --example lifecycle
//! ```

mod api;
mod taints;

use std::{sync::Arc, time::Duration};

use anyhow::Result;
use futures::StreamExt;
use kube::{
    Api, Client, CustomResourceExt, Resource, ResourceExt,
    api::{DeleteParams, ListParams, PostParams},
    runtime::{Controller, controller::Action, watcher::Config},
};
use serde_json::json;
use taintsync_controllers::Reports;
use taintsync_core::inherit::needs_no_rollout;

use self::api::{Server, ServerGroup, ServerSpec};

const GROUP_LABEL: &str = "example.com/group";

struct Context {
    servers: Api<Server>,
    groups: Api<ServerGroup>,
    reports: Reports,
}

#[tokio::main(flavor = "current_thread")]
async fn main() -> Result<()> {
    if std::env::args().nth(1).as_deref() == Some("manifests") {
        let [policy, binding] = taintsync_api::policy::manifests_for("example.com");
        for manifest in [json!(Server::crd()), json!(ServerGroup::crd()), policy, binding] {
            println!("---\n{manifest}");
        }
        return Ok(());
    }
    let client = Client::try_default().await?;
    let taints = taints::controller(client.clone())?;
    let (servers, groups) = (Api::default_namespaced(client.clone()), Api::default_namespaced(client));
    let context = Arc::new(Context { servers, groups, reports: taints.reports() });

    let servers = Controller::new(context.servers.clone(), Config::default())
        .reconcile_on(taints::changes(&context.reports))
        .run(reconcile_server, retry, context.clone());
    let groups = Controller::new(context.groups.clone(), Config::default())
        .owns(context.servers.clone(), Config::default())
        .reconcile_on(taints::changes(&context.reports))
        .run(reconcile_group, retry, context.clone());
    tokio::select! {
        result = taints.run(async { drop(tokio::signal::ctrl_c().await) }) => result?,
        _ = servers.count() => {}
        _ = groups.count() => {}
    }
    Ok(())
}

#[expect(clippy::needless_pass_by_value, reason = "kube-runtime calls it this way")]
fn retry<K: Resource>(object: Arc<K>, error: &kube::Error, _: Arc<Context>) -> Action {
    eprintln!("{}: {error}", object.name_any());
    Action::requeue(Duration::from_secs(1))
}

async fn reconcile_server(old: Arc<Server>, context: Arc<Context>) -> kube::Result<Action> {
    let mut server = Server::clone(&old);
    let status = server.status.get_or_insert_default();
    // A real controller would power on a machine here, whose kubelet registers with `example.com/uninitialized`.
    status.provider_id.get_or_insert_with(|| format!("example://{}", old.name_any()));
    if let Some(report) = context.reports.get(&*old) {
        report.set_condition(&mut status.conditions);
        report.set_node_ref(&mut status.node_ref);
    }
    if server.status != old.status {
        context.servers.replace_status(&old.name_any(), &PostParams::default(), &server).await?;
    }
    Ok(Action::await_change())
}

async fn reconcile_group(old: Arc<ServerGroup>, context: Arc<Context>) -> kube::Result<Action> {
    let mut group = ServerGroup::clone(&old);
    let (template, status) = (&old.spec.template, group.status.get_or_insert_default());
    if status.template.as_ref().is_none_or(|last| matches!(needs_no_rollout(last, template), Ok(false))) {
        status.revision += 1;
        status.template = Some(template.clone());
    }
    if let Some(report) = context.reports.get(&*old) {
        report.set_condition(&mut status.conditions);
    }
    let revision = status.revision;
    if group.status == old.status {
        scale(&group, revision, &context.servers).await?;
    } else {
        context.groups.replace_status(&old.name_any(), &PostParams::default(), &group).await?;
    }
    Ok(Action::await_change())
}

/// Creates the Servers of the current revision, and deletes all others once those have their Nodes.
async fn scale(group: &ServerGroup, revision: u64, servers: &Api<Server>) -> kube::Result<()> {
    let existing = servers.list(&ListParams::default().labels(&format!("{GROUP_LABEL}={}", group.name_any()))).await?;
    let desired_names: Vec<_> =
        (0..group.spec.replicas).map(|index| format!("{}-{revision}-{index}", group.name_any())).collect();
    let (current, others): (Vec<_>, Vec<_>) =
        existing.into_iter().partition(|server| desired_names.contains(&server.name_any()));
    for name in desired_names.iter().filter(|name| current.iter().all(|server| server.name_any() != **name)) {
        let spec = ServerSpec { image: group.spec.template.image.clone(), revision: Some(revision), taints: None };
        let mut server = Server::new(name, spec);
        server.labels_mut().insert(GROUP_LABEL.into(), group.name_any());
        server.owner_references_mut().extend(group.controller_owner_ref(&()));
        servers.create(&PostParams::default(), &server).await?;
    }
    let has_node = |server: &Server| server.status.as_ref().is_some_and(|status| status.node_ref.is_some());
    if current.len() == desired_names.len() && current.iter().all(has_node) {
        // A real controller would drain each Node first.
        for server in others.iter().filter(|server| server.spec.revision <= Some(revision)) {
            servers.delete(&server.name_any(), &DeleteParams::default()).await?;
        }
    }
    Ok(())
}
