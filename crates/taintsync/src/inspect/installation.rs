//! The installed controller, as its Deployment and its Lease show it.

use anyhow::{Context, Result, bail};
use k8s_openapi::{
    api::{apps::v1::Deployment, coordination::v1::Lease, core::v1::Container},
    jiff::{SignedDuration, Timestamp},
};
use kube::{ResourceExt, core::Status};
use serde_json::json;
use taintsync_controllers::client::{ApiClient, Collection};
use taintsync_core::{
    Taint,
    model::{NodeView, Placement, PodView},
};

use crate::{flags::RuleFlags, output::format_list};

const DEFAULT_LEASE: &str = "taintsync";

pub(crate) struct Installation {
    namespace: String,
    name: String,
    /// `trusted_namespace` is always set.
    pub(crate) rules: RuleFlags,
    watched_namespace: Option<String>,
    lease: Option<String>,
    placement: Placement,
}

impl Installation {
    /// Of several controllers, prefers the one that `flags` name, then the one for `namespace`.
    pub(crate) async fn find(client: &ApiClient, flags: &RuleFlags, namespace: &str) -> Result<Option<Self>> {
        let trusted = flags.trusted_namespace.as_deref();
        let mut deployments = Vec::new();
        for scope in [None, Some(trusted.unwrap_or(namespace))] {
            let labeled = Collection::of::<Deployment>(scope).with_labels("app.kubernetes.io/name=taintsync");
            match client.list(&labeled, None, Some).await {
                Err(error) if error.has_status(Status::is_forbidden) => continue,
                listed => deployments = listed.context("cannot look for the controller")?.items,
            }
            break;
        }
        let mut found: Vec<_> = deployments.iter().filter_map(Self::from_deployment).collect();
        let rank = |each: &Self| {
            let own = each.rules.trusted_namespace.as_deref();
            let watched = each.watched_namespace.as_deref();
            (own == trusted, watched == Some(namespace), own == Some(namespace), watched.is_none())
        };
        let best = found.iter().map(rank).max();
        found.retain(|each| Some(rank(each)) == best);
        match &found[..] {
            [first, rest @ ..] if rest.iter().any(|other| other.rules != first.rules) => match trusted {
                Some(_) => Ok(None),
                None => bail!(
                    "there are several controllers ({}); choose one with --trusted-namespace",
                    format_list(found.iter().map(|each| format!("{}/{}", each.namespace, each.name)), 4)
                ),
            },
            _ => Ok(found.into_iter().next()),
        }
    }

    fn from_deployment(deployment: &Deployment) -> Option<Self> {
        let (namespace, pod) = (deployment.namespace()?, deployment.spec.as_ref()?.template.spec.as_ref()?);
        let container =
            pod.containers.iter().find(|container| list_arguments(container).any(|argument| argument == "run"))?;
        let mut rules = RuleFlags::from_values(|flag| find_flag_value(container, flag));
        rules.trusted_namespace.get_or_insert_with(|| {
            let variable = container.env.iter().flatten().find(|each| each.name == "TAINTSYNC_TRUSTED_NAMESPACE");
            variable.and_then(|variable| variable.value.clone()).unwrap_or_else(|| namespace.clone())
        });
        let is_elected =
            list_arguments(container).any(|argument| matches!(argument, "--leader-elect" | "--leader-elect=true"));
        let lease = find_flag_value(container, "leader-elect-resource-name").unwrap_or_else(|| DEFAULT_LEASE.into());
        let pod: PodView = serde_json::from_value(json!({"metadata": {}, "spec": pod})).ok()?;
        Some(Self {
            namespace,
            name: deployment.name_any(),
            rules,
            watched_namespace: find_flag_value(container, "namespace"),
            lease: is_elected.then_some(lease),
            placement: Placement::clone(&pod.template.placement),
        })
    }

    /// Returns a warning if the controller's Pods could be scheduled to none of `nodes`, with the given taints.
    pub(crate) fn check_schedulable<'a>(
        &self,
        nodes: impl Iterator<Item = (&'a NodeView, &'a [Taint])>,
    ) -> Option<String> {
        let Self { namespace, name, placement, .. } = self;
        let mut nodes = nodes.peekable();
        nodes.peek()?;
        let is_schedulable = |(node, taints): (&NodeView, &[Taint])| {
            node.is_ready()
                && !node.managed.is_cordoned
                && placement.selects(node)
                && taints.iter().all(|taint| placement.can_run_with(taint))
        };
        (!nodes.any(is_schedulable)).then(|| {
            format!(
                "the controller's own Pods could not be scheduled to any Node; give Deployment \
                 {namespace}/{name} a toleration, or leave a Node untainted"
            )
        })
    }
}

fn list_arguments(container: &Container) -> impl Iterator<Item = &str> {
    container.command.iter().chain(&container.args).flatten().map(String::as_str)
}

/// Reads `--flag=value` or `--flag value`. Ignores a value with a `$(VARIABLE)` reference.
fn find_flag_value(container: &Container, flag: &str) -> Option<String> {
    let next_arguments = list_arguments(container).skip(1).map(Some).chain([None]);
    let values = list_arguments(container).zip(next_arguments).filter_map(|(argument, next)| {
        let rest = argument.strip_prefix("--")?.strip_prefix(flag)?;
        if rest.is_empty() { next } else { rest.strip_prefix('=') }
    });
    values.last().filter(|value| !value.is_empty() && !value.contains("$(")).map(String::from)
}

pub(super) async fn detect_outage(
    client: &ApiClient,
    installation: Option<&Installation>,
    trusted_namespace: &str,
) -> Option<String> {
    let get_lease = async |namespace, name| client.get(&Collection::of::<Lease>(Some(namespace)), name).await.ok();
    let cause = match installation {
        Some(Installation { namespace, lease: Some(name), .. }) => match get_lease(&**namespace, &**name).await? {
            Some(lease) => describe_expiry(&lease),
            None => Some(format!("it has never acquired its Lease {namespace}/{name}")),
        },
        Some(Installation { namespace, name, .. }) => {
            let deployment = client.get(&Collection::of::<Deployment>(Some(namespace)), name).await.ok()?;
            let ready_replicas = deployment.and_then(|deployment: Deployment| deployment.status?.ready_replicas);
            (ready_replicas.unwrap_or(0) == 0).then(|| format!("Deployment {namespace}/{name} has no Ready Pod"))
        }
        None => describe_expiry(&get_lease(trusted_namespace, DEFAULT_LEASE).await??),
    };
    cause.map(|cause| format!("the controller is down: {cause}"))
}

fn describe_expiry(lease: &Lease) -> Option<String> {
    let (name, spec) = (format!("{}/{}", lease.namespace()?, lease.name_any()), lease.spec.as_ref()?);
    if spec.holder_identity.as_ref().is_none_or(String::is_empty) {
        return Some(format!("Lease {name} has no holder"));
    }
    let (renewed, duration) =
        (spec.renew_time.as_ref()?.0, SignedDuration::from_secs(spec.lease_duration_seconds?.into()));
    (Timestamp::now().duration_since(renewed) > duration)
        .then(|| format!("Lease {name} was last renewed at {renewed:.0}"))
}
