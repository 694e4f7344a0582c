//! The plan report, and its text and Markdown forms.

use std::{cmp::Reverse, collections::BTreeMap, fmt::Write};

use anstyle::{AnsiColor, Style};
use serde::Serialize;
use taintsync_core::{Edit, model::Name};

use super::{
    comparison::{ClusterPlan, NodePlan, Note},
    gate::GateFailure,
    lifts::LiftPlan,
    workloads::{Downtime, PdbPlan, PodOutcome, WorkloadPlan},
};
use crate::{
    inspect::TaintChange,
    output::{Page, Report, format_count, format_list},
};

const MAX_CAUSED_BYTES: usize = 8000;
const MAX_IN_PROGRESS_BYTES: usize = 4000;
const MAX_NAMES: usize = 6;
const MAX_GROUPS: usize = 10;
const MAX_WORKLOADS: usize = 20;

#[derive(Serialize)]
pub(super) struct PlanReport {
    pub(super) clusters: Vec<ClusterPlan>,
    /// The stored declarations that the files lack, as `namespace/Kind/name`, if they are planned as deleted.
    pub(super) pruned: Vec<String>,
    /// The same, if they are not.
    pub(super) unlisted: Vec<String>,
    pub(super) failures: Vec<GateFailure>,
}

#[derive(Clone, Copy, PartialEq)]
enum Part {
    Caused,
    /// What would happen without them too.
    InProgress,
}

impl Part {
    fn includes(self, is_in_progress: bool) -> bool {
        is_in_progress == (self == Self::InProgress)
    }
}

impl Report for PlanReport {
    fn write(&self, page: &mut Page) {
        self.write_part(Part::Caused, page);
        if self.summarize_part(Part::InProgress).is_some() {
            page.add_heading("== Already in progress, with or without these files ==");
            self.write_part(Part::InProgress, page);
        }
        page.add_blank_line();
        for line in self.format_totals() {
            page.add_line(0, line);
        }
        page.add_styled(Style::new().bold(), 0, self.format_summary());
        for failure in &self.failures {
            page.add_styled(AnsiColor::Red.on_default().bold(), 0, failure);
        }
    }
}

impl PlanReport {
    /// A pull request comment. User input appears only inside code blocks.
    pub(super) fn format_markdown(&self) -> String {
        let mut text = format!("### {}\n", self.format_summary());
        for line in self.failures.iter().map(|failure| format!("**{failure}**")).chain(self.format_totals()) {
            let _ = write!(text, "\n{line}\n");
        }
        let [caused, under_way] = [Part::Caused, Part::InProgress].map(|part| {
            let mut page = Page::default();
            self.write_part(part, &mut page);
            page
        });
        if !caused.is_empty() {
            let _ = write!(text, "\n{}", caused.to_code_block(MAX_CAUSED_BYTES));
        }
        if !under_way.is_empty() {
            let block = under_way.to_code_block(MAX_IN_PROGRESS_BYTES);
            let _ = write!(text, "\n<details><summary>Already in progress</summary>\n\n{block}\n</details>\n");
        }
        text
    }

    fn format_summary(&self) -> String {
        let nodes = format_count(self.sum(|cluster| cluster.total_nodes), "Node");
        match self.summarize_part(Part::Caused) {
            Some((changed, pods)) => format!("Plan: change {changed} of {nodes}; {pods}."),
            None if self.summarize_part(Part::InProgress).is_some() => {
                format!("Plan: no further taint changes on {nodes}.")
            }
            None => format!("Plan: no taint changes on {nodes}."),
        }
    }

    fn format_totals(&self) -> Vec<String> {
        let under_way = self.summarize_part(Part::InProgress);
        let describe = |(changed, pods)| format!("In progress: a change to {}; {pods}.", format_count(changed, "Node"));
        let mut lines = Vec::from_iter(under_way.map(describe));
        if self.sum(|cluster| cluster.nodes.len()) > 0 {
            let (before, after) = (self.sum(|each| each.open_nodes_before), self.sum(|each| each.open_nodes_after));
            lines.push(format!("Nodes left for Pods with no tolerations: {after} (now {before})"));
        }
        lines
    }

    fn sum(&self, number: impl Fn(&ClusterPlan) -> usize) -> usize {
        self.clusters.iter().map(number).sum()
    }

    /// Returns the number of changed Nodes and a phrase about their Pods, or `None` if `part` is empty.
    fn summarize_part(&self, part: Part) -> Option<(usize, String)> {
        let (mut nodes, mut evicted, mut blocked, mut evicted_later) = (0, 0, 0, 0);
        for node in self.clusters.iter().flat_map(|cluster| &cluster.nodes) {
            let pods = || node.pods.iter().filter(|pod| part.includes(pod.under_way));
            nodes += usize::from(node.list_changes(part).next().is_some() || pods().next().is_some());
            *(if node.blocked { &mut evicted_later } else { &mut evicted }) +=
                pods().filter(|pod| pod.outcome != PodOutcome::Blocked).count();
            blocked += usize::from(pods().any(|pod| pod.outcome == PodOutcome::Blocked));
        }
        let mut phrases = vec![format!("{} would be evicted", format_count(evicted, "Pod"))];
        phrases.extend((evicted_later > 0).then(|| format!(", and {evicted_later} more once unblocked")));
        phrases.extend((blocked > 0).then(|| format!("; {} would be blocked", format_count(blocked, "Node"))));
        (nodes > 0).then(|| (nodes, phrases.concat()))
    }

    fn write_part(&self, part: Part, page: &mut Page) {
        if part == Part::Caused {
            page.add_section("Deleted, since the files lack them:", &self.pruned);
        }
        for cluster in &self.clusters {
            let has_more = cluster.nodes.iter().any(|node| node.list_changes(part).next().is_some());
            if let Some(name) = &cluster.cluster_name
                && (part == Part::Caused || has_more)
            {
                page.add_heading(format!("Cluster {}/{name}", cluster.namespace));
            }
            if part == Part::Caused {
                page.add_section("Warnings:", &cluster.warnings);
            }
            cluster.write_changes(part, page);
            cluster.write_workloads(part, page);
            if part == Part::Caused {
                cluster.write_sections(page);
            }
        }
        if part == Part::Caused && !self.unlisted.is_empty() {
            page.add_blank_line();
            let (number, names) =
                (format_count(self.unlisted.len(), "stored declaration"), format_list(self.unlisted.iter(), 3));
            page.add_line(0, format!("The files lack {number} ({names}); --prune plans their deletion."));
        }
    }
}

impl NodePlan {
    fn list_changes(&self, part: Part) -> impl Iterator<Item = &TaintChange> {
        self.changes.iter().filter(move |each| part.includes(each.under_way)).map(|each| &each.change)
    }

    fn describe_pacing(&self, part: Part) -> &'static str {
        let has_pods = self.pods.iter().any(|pod| part.includes(pod.under_way));
        match (self.blocked, self.paced) {
            (true, _) if has_pods => ", blocked",
            (_, true) if has_pods => ", paced",
            _ => "",
        }
    }
}

fn format_nodes<'a>(nodes: impl ExactSizeIterator<Item = &'a Name>, suffix: &str) -> String {
    format!("{}{suffix}: {}", format_count(nodes.len(), "Node"), format_list(nodes, MAX_NAMES))
}

/// Writes one line for an edit that several Nodes share, with all their declarations.
fn write_change<'a>(page: &mut Page, edit: &Edit, changes: impl Iterator<Item = &'a TaintChange>) {
    let mut from: Vec<_> = changes.flat_map(|change| &change.from).collect();
    from.sort();
    from.dedup();
    let color = match edit {
        Edit::Add(_) => AnsiColor::Green,
        Edit::Change { .. } => AnsiColor::Yellow,
        Edit::Remove(_) => AnsiColor::Red,
    };
    let from = if from.is_empty() { String::new() } else { format!("  [{}]", format_list(from.iter(), 3)) };
    page.add_styled(color.on_default(), 0, format!("{edit}{from}"));
}

impl ClusterPlan {
    fn write_changes(&self, part: Part, page: &mut Page) {
        let mut groups = BTreeMap::<_, Vec<&NodePlan>>::new();
        for node in &self.nodes {
            let edits: Vec<_> = node.list_changes(part).map(|change| change.edit.to_string()).collect();
            if !edits.is_empty() {
                groups.entry((edits, node.describe_pacing(part))).or_default().push(node);
            }
        }
        let mut groups: Vec<_> = groups.into_values().collect();
        groups.sort_by_key(|nodes| (Reverse(nodes.len()), &nodes[0].name));
        for nodes in groups.iter().take(MAX_GROUPS) {
            page.add_heading(format_nodes(nodes.iter().map(|node| &node.name), nodes[0].describe_pacing(part)));
            for (index, change) in nodes[0].list_changes(part).enumerate() {
                write_change(page, &change.edit, nodes.iter().filter_map(|node| node.list_changes(part).nth(index)));
            }
        }
        if let rest @ 1.. = groups.iter().skip(MAX_GROUPS).map(Vec::len).sum() {
            page.add_heading(format!("{} with other changes; -o json has them all", format_count(rest, "Node")));
        }
        if part == Part::Caused && !self.annotations_only.is_empty() {
            page.add_heading(format_nodes(self.annotations_only.iter(), ", annotations only"));
        }
    }

    fn write_workloads(&self, part: Part, page: &mut Page) {
        // Bare Pods with the same description share a line.
        let (mut lines, mut bare_pod_lines) = (Vec::<Vec<_>>::new(), BTreeMap::new());
        for workload in self.workloads.iter().filter(|each| part.includes(each.under_way)) {
            let next = lines.len();
            let line =
                if workload.is_bare() { *bare_pod_lines.entry(workload.describe()).or_insert(next) } else { next };
            match lines.get_mut(line) {
                Some(groups) => groups.push(workload),
                None => lines.push(vec![workload]),
            }
        }
        if !lines.is_empty() {
            page.add_heading("Pods, by workload:");
        }
        for groups in lines.iter().take(MAX_WORKLOADS) {
            let (first, names) = (groups[0], groups.iter().map(|each| format!("{}/{}", each.namespace, each.name)));
            let (names, phrases) = (format_list(names, MAX_NAMES), first.describe());
            let line = match groups.len() {
                1 if first.is_bare() => format!("Pod {names}: {phrases}"),
                1 => {
                    let each = if first.outcome == PodOutcome::Blocked && first.pods.len() > 1 { ", each" } else { "" };
                    format!("{} {names}: {}{each} {phrases}", first.kind, format_count(first.pods.len(), "Pod"))
                }
                _ => format!("Pods {names}: each {phrases}"),
            };
            page.add_line(2, line);
        }
        if let rest @ 1.. = lines.iter().skip(MAX_WORKLOADS).flatten().map(|each| each.pods.len()).sum() {
            page.add_line(2, format!("and {}; -o json has them all", format_count(rest, "more Pod")));
        }
    }

    fn write_sections(&self, page: &mut Page) {
        let mut called_off = BTreeMap::<_, Vec<_>>::new();
        for each in &self.called_off {
            called_off.entry(each.change.edit.to_string()).or_default().push(&each.node);
        }
        let line = |(edit, nodes): (String, Vec<&Name>)| format!("{edit} on {}", format_nodes(nodes.into_iter(), ""));
        page.add_section("In progress, and canceled:", called_off.into_iter().map(line));
        let tolerating: Vec<_> = self.nodes.iter().flat_map(|node| &node.tolerating_pods).collect();
        let tolerating = (!tolerating.is_empty()).then(|| format_list(tolerating.iter(), MAX_WORKLOADS));
        page.add_section("Pods that stay, since they tolerate the taint:", tolerating);
        page.add_section("Limiting PodDisruptionBudgets:", self.pdbs.iter().map(PdbPlan::format_line));
        page.add_section("Lifts:", self.lifts.iter().map(LiftPlan::format_line));
        page.add_section("Notes:", self.notes.iter().map(Note::format_line));
    }
}

impl WorkloadPlan {
    fn is_bare(&self) -> bool {
        self.kind == "Pod"
    }

    fn describe(&self) -> String {
        let downtime = match self.downtime {
            Some(_) if self.is_bare() => "; would not be recreated",
            Some(Downtime::NoReadyPod) => "; no Ready Pod for a while",
            Some(Downtime::Unprotected) | None => "",
        };
        let empty_dir = if self.loses_empty_dir { "; loses an emptyDir" } else { "" };
        format!("{}{downtime}{empty_dir}", self.how)
    }
}

impl PdbPlan {
    fn format_line(&self) -> String {
        let Self { namespace, name, allows, evicted_pods, deleted_pods } = self;
        let waits =
            (*evicted_pods > 0).then(|| format!("the eviction of {} waits for it", format_count(*evicted_pods, "Pod")));
        let ignores =
            (*deleted_pods > 0).then(|| format!("the taint deletes {} regardless", format_count(*deleted_pods, "Pod")));
        let what = [waits, ignores].into_iter().flatten().collect::<Vec<_>>().join(", and ");
        format!("{namespace}/{name} allows {} now: {what}", format_count(*allows, "disruption"))
    }
}

impl Note {
    fn format_line(&self) -> String {
        let Self { object, message, .. } = self;
        if message.starts_with(&format!("{object} ")) { message.clone() } else { format!("{object}: {message}") }
    }
}
