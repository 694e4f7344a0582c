//! The status of each declaration, computed from its Nodes and merged with the controller's condition.

use std::{
    cmp::Reverse,
    collections::{BTreeMap, HashMap},
};

use serde::Serialize;
use taintsync_api::{Kind, v1beta2::Reason};
use taintsync_core::{
    Edit, Mode, Problem, Taint,
    drain::has_drain_record,
    model::{Cause, Diagnostic, Name, NodeView, ObjectRef, Origin, Scope, TaintSource},
    status::compute_status,
};

use super::cache::{Entry, StatusCache};
use crate::inspect::{Cluster, LazyReader, NodeForecast, Session, TaintChange, forecast_nodes, is_controller_failure};

#[derive(Default, Serialize)]
#[serde(rename_all = "camelCase")]
pub(super) struct Overview {
    pub(super) declarations: Vec<Row>,
    /// Taints pending removal from Nodes that no declaration selects any more.
    pub(super) leftovers: Vec<TaintNotice>,
    pub(super) orphans: Vec<TaintNotice>,
    pub(super) lifting: Vec<TaintNotice>,
    pub(super) warnings: Vec<String>,
    #[serde(skip)]
    is_unchecked: bool,
}

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
pub(super) struct Row {
    pub(super) namespace: String,
    cluster_name: Option<String>,
    api_group: &'static str,
    #[serde(serialize_with = "serialize_kind")]
    pub(super) kind: Kind,
    pub(super) name: Name,
    pub(super) nodes: Option<usize>,
    pub(super) up_to_date_nodes: Option<usize>,
    /// `None` until the controller has observed this generation.
    pub(super) reason: Option<Reason>,
    pub(super) message: String,
    /// True if the object's status differs from what the Nodes show.
    pub(super) controller_lags: bool,
}

#[expect(clippy::trivially_copy_pass_by_ref, reason = "serde passes a reference")]
fn serialize_kind<S: serde::Serializer>(kind: &Kind, serializer: S) -> Result<S::Ok, S::Error> {
    serializer.collect_str(kind)
}

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
pub(super) struct TaintNotice {
    namespace: String,
    pub(super) cluster_name: Option<String>,
    node: Name,
    #[serde(flatten)]
    taint: Taint,
    pub(super) message: String,
}

type NodeDiagnostics = HashMap<Name, Vec<Diagnostic>>;

impl Overview {
    pub(super) async fn compute(session: &Session, cache: &StatusCache<'_>) -> Self {
        let mut overview = Self { warnings: cache.outage.iter().cloned().collect(), ..Self::default() };
        let mut evaluated = BTreeMap::new();
        for (scope, cluster) in &cache.clusters {
            match cluster {
                Ok(cluster) => {
                    evaluated.insert(scope, (cluster, overview.evaluate_cluster(session, cache, cluster).await));
                }
                Err(error) if cache.list_shown().any(|entry| entry.scope == *scope) => {
                    overview.is_unchecked = true;
                    overview.warnings.push(format!("the Nodes are not checked, only what is reported: {error:#}"));
                }
                Err(_) => {}
            }
        }
        for entry in cache.list_shown() {
            // In `Mode::Beside` the controller writes no status to Cluster API objects.
            let has_status = entry.declaration.id.origin == Origin::Taintsync || session.settings.mode != Mode::Beside;
            if !has_status && entry.declaration.taint_source == TaintSource::Unspecified {
                continue;
            }
            let mut row = Row::from_status(entry);
            match (evaluated.get(&entry.scope), session.settings.check_scope(&entry.scope)) {
                (Some((Cluster { index, rules, freeze, .. }, diagnostics)), _) => {
                    let get_diagnostics = |node: &Name| diagnostics.get(node).into_iter().flatten();
                    let observed = compute_status(index, &entry.declaration, rules, freeze.as_ref(), get_diagnostics);
                    (row.nodes, row.up_to_date_nodes) = (Some(observed.node_count), Some(observed.up_to_date_count));
                    if has_status {
                        row.merge_reported((&observed.cause).into(), entry.reported.as_ref(), cache.outage.is_some());
                    } else {
                        row.set_condition((&observed.cause).into());
                    }
                }
                (None, Some(refusal)) => row.set_condition((&refusal).into()),
                (None, None) if has_status => {}
                (None, None) => row.set_condition(Problem::new(Reason::ClusterUnreachable, "its Nodes cannot be read")),
            }
            overview.declarations.push(row);
        }
        overview.declarations.sort_by_cached_key(|row| (row.namespace.clone(), Reverse(row.kind), row.name.clone()));
        overview
    }

    async fn evaluate_cluster(
        &mut self,
        session: &Session,
        cache: &StatusCache<'_>,
        cluster: &Cluster,
    ) -> NodeDiagnostics {
        let forecasts = LazyReader::new(&cluster.client).evaluate(|reader| forecast_nodes(cluster, reader)).await;
        let Cluster { index, scope, .. } = cluster;
        let nodes = || forecasts.iter().filter_map(|(name, forecast)| Some((index.node(name)?, forecast)));
        if let (None, Some(installation)) = (&scope.cluster_name, &session.installation) {
            let final_taints = nodes().map(|(node, forecast)| (node, forecast.get_final_taints(node)));
            self.warnings.extend(installation.check_schedulable(final_taints));
        }
        let mut diagnostics = HashMap::new();
        for (node, forecast) in nodes() {
            let selecting = index.selecting_declarations(&node.name);
            if cache.shows_all() || selecting.iter().any(|id| cache.shows(id)) {
                self.add_notices(scope, &node.name, forecast, !selecting.is_empty());
            }
            let pending = diagnose_pending_writes(cluster, node, forecast);
            diagnostics.insert(node.name.clone(), [&forecast.diagnostics[..], &pending].concat());
        }
        diagnostics
    }

    fn add_notices(&mut self, scope: &Scope, node: &Name, forecast: &NodeForecast, is_selected: bool) {
        let notice = |taint: &Taint, message| TaintNotice {
            namespace: scope.namespace.clone(),
            cluster_name: scope.cluster_name.clone(),
            node: node.clone(),
            taint: taint.clone(),
            message,
        };
        self.orphans.extend(forecast.orphans.iter().map(|orphan| notice(&orphan.taint, orphan.to_string())));
        let lifting =
            forecast.lifting.iter().filter_map(|each| Some(notice(each.taint.as_ref()?, each.cause.to_string())));
        self.lifting.extend(lifting);
        if !is_selected {
            let to_notice = |change: &TaintChange| notice(change.edit.taint(), describe_pending_change(node, change));
            self.leftovers.extend(forecast.changes.iter().map(to_notice));
        }
    }

    pub(super) fn is_empty(&self) -> bool {
        self.declarations.is_empty() && self.leftovers.is_empty()
    }

    pub(super) fn count_applied(&self) -> usize {
        self.declarations.iter().filter(|row| row.reason == Some(Reason::Applied)).count()
    }

    pub(super) fn is_in_progress(&self) -> bool {
        self.declarations.iter().any(Row::is_in_progress) || !self.leftovers.is_empty()
    }

    pub(super) fn is_in_sync(&self) -> bool {
        self.count_applied() == self.declarations.len() && self.leftovers.is_empty() && !self.is_unchecked
    }
}

/// Returns a diagnostic for each pending write, attributed to the declarations that cause it.
fn diagnose_pending_writes(cluster: &Cluster, node: &NodeView, forecast: &NodeForecast) -> Vec<Diagnostic> {
    let Cluster { index, rules, .. } = cluster;
    let Some(after) = &forecast.after else { return Vec::new() };
    let (name, names) = (&node.name, rules.conventions.names());
    let to_diagnostic =
        |cause: &Cause, id: &ObjectRef| Diagnostic { declaration: Some(id.clone()), ..cause.clone().into() };
    let mut diagnostics = Vec::new();
    // The pending taint is removed with some other change, unless its rollout was canceled.
    for change in forecast.changes.iter().filter(|each| each.edit.taint().key != names.pending || each.from.is_empty())
    {
        let diagnostic = Cause::TaintNotWritten(describe_pending_change(name, change));
        let selecting = index.selecting_declarations(name).iter().filter(|id| change.from.contains(&id.to_string()));
        let attributed: Vec<_> = selecting.map(|id| to_diagnostic(&diagnostic, id)).collect();
        diagnostics.extend(if attributed.is_empty() { vec![diagnostic.into()] } else { attributed });
    }
    if forecast.changes.is_empty() {
        let differs = |annotation| after.annotation(annotation) != node.managed.annotation(annotation);
        if differs(names.drain) {
            let diagnostic = Cause::DrainNotFinished(name.clone());
            let desired = index.compute_desired_state(node);
            let recorded = desired.paced_taints.iter().filter(|paced| has_drain_record(paced, &node.managed, names));
            let declarers = recorded.flat_map(|paced| desired.declarers(paced.desired));
            diagnostics.extend(declarers.map(|declaration| to_diagnostic(&diagnostic, &declaration.id)));
        }
        if let Some(annotation) =
            [names.managed_taints, names.declared_by].into_iter().find(|&annotation| differs(annotation))
        {
            diagnostics.push(Cause::AnnotationNotWritten(name.clone(), annotation).into());
        }
    }
    diagnostics
}

fn describe_pending_change(node: &str, change: &TaintChange) -> String {
    match &change.edit {
        _ if change.may_be_orphan => change.describe_possible_orphan(node),
        Edit::Remove(taint) => format!("Node {node} still has {taint}"),
        edit => format!("Node {node} does not have {} yet", edit.taint()),
    }
}

impl Row {
    fn from_status(Entry { scope, declaration, reported, counts: [nodes, up_to_date] }: &Entry) -> Self {
        let (id, reason) = (&declaration.id, reported.as_ref().map(|condition| condition.reason));
        let (nodes, up_to_date_nodes) = match reason {
            _ if id.kind == Kind::Machine => {
                (Some(nodes.unwrap_or(0)), Some(usize::from(reason == Some(Reason::Applied))))
            }
            Some(_) => (*nodes, *up_to_date),
            None => (*nodes, None),
        };
        Self {
            namespace: scope.namespace.clone(),
            cluster_name: scope.cluster_name.clone(),
            api_group: id.origin.group(),
            kind: id.kind,
            name: id.name.clone(),
            nodes,
            up_to_date_nodes,
            reason,
            message: reported.as_ref().map_or("the controller has not reported on it yet", |own| &own.message).into(),
            controller_lags: false,
        }
    }

    fn set_condition(&mut self, condition: Problem) {
        (self.reason, self.message) = (Some(condition.reason), condition.message);
    }

    /// Merges the condition `observed` on the Nodes into the row, which so far has the `reported` one.
    fn merge_reported(&mut self, observed: Problem, reported: Option<&Problem>, is_down: bool) {
        let Some(reported) = reported.map(|condition| condition.reason) else {
            self.controller_lags = true;
            if observed.reason != Reason::Applied {
                self.message = format!("{}; {}", self.message, observed.message);
            }
            return;
        };
        // The Nodes do not show a failed write, a wait for Pods, or that the controller has other settings.
        let is_controller_only =
            is_controller_failure(reported) || matches!(reported, Reason::Blocked | Reason::RollingOut);
        if is_controller_only && !is_down && reported <= observed.reason {
            return;
        }
        self.controller_lags = reported != observed.reason;
        self.set_condition(observed);
        if self.controller_lags {
            let observed = if self.message.is_empty() { "the Nodes are as declared" } else { &self.message };
            self.message = format!("{observed}; the controller lags, and still reports {reported}");
        }
    }

    /// `Blocked` can clear by itself, when a Job finishes or a replacement is scheduled.
    pub(super) fn is_in_progress(&self) -> bool {
        matches!(self.reason, None | Some(Reason::RollingOut | Reason::Blocked))
    }

    pub(super) fn is_machine(&self) -> bool {
        self.kind == Kind::Machine
    }
}
