//! The text form of the status.

use std::collections::{BTreeMap, HashSet};

use super::{
    overview::{Overview, Row, TaintNotice},
    target::NOT_FOUND_HINT,
};
use crate::output::{Page, Report, format_count, format_list};

/// Above this number, Machines with the same reason share a row.
const MAX_MACHINE_ROWS: usize = 10;

impl Report for Overview {
    fn write(&self, page: &mut Page) {
        if self.declarations.is_empty() {
            page.add_line(0, format!("There are no declarations; {NOT_FOUND_HINT}."));
        } else {
            self.write_table(page);
        }
        page.add_section("Pending removal:", self.leftovers.iter().map(TaintNotice::format_line));
        page.add_section("Orphans:", self.orphans.iter().map(TaintNotice::format_line));
        page.add_section("Waiting to be lifted:", self.lifting.iter().map(TaintNotice::format_line));
        page.add_section("Warnings:", &self.warnings);
        if !self.declarations.is_empty() {
            let total = format_count(self.declarations.len(), "declaration");
            page.add_heading(format!("{} of {total} applied.", self.count_applied()));
        }
    }
}

impl Overview {
    /// Returns the up-to-date and total Node counts, and a line about the first rollout in progress.
    pub(super) fn compute_progress(&self) -> (usize, usize, String) {
        let in_progress = || self.declarations.iter().filter(|row| row.is_in_progress());
        let Some(first) = in_progress().next() else {
            return (0, 0, self.leftovers.first().map_or_default(TaintNotice::format_line));
        };
        // A group's count includes its Machines.
        let counted = || in_progress().filter(|row| row.is_machine() == first.is_machine());
        let total = counted().filter_map(|row| row.nodes).sum();
        let done = counted().filter_map(|row| row.up_to_date_nodes).sum();
        (done, total, format!("{done}/{total} {}/{}: {}", first.kind, first.name, first.message))
    }

    fn write_table(&self, page: &mut Page) {
        let mut groups = BTreeMap::<_, Vec<&Row>>::new();
        for row in self.declarations.iter().filter(|row| row.is_machine()) {
            groups.entry((&row.namespace, row.reason)).or_default().push(row);
        }
        let cells = |rows: &[&Row], name: String| {
            let sum = |number: fn(&Row) -> Option<usize>| rows.iter().map(|row| number(row)).sum::<Option<usize>>();
            let progress =
                sum(|row| row.up_to_date_nodes).zip(sum(|row| row.nodes)).map(|(done, all)| format!("{done}/{all}"));
            let reason = rows[0].reason.map_or_else(|| "Unknown".into(), |reason| reason.to_string());
            [rows[0].namespace.clone(), name, progress.unwrap_or_else(|| "-".into()), reason]
        };
        // These have a section of their own.
        let listed_messages: HashSet<_> =
            self.orphans.iter().chain(&self.lifting).map(|remark| &remark.message).collect();
        let get_note =
            |row: &Row| if listed_messages.contains(&row.message) { String::new() } else { row.message.clone() };
        let rows = self.declarations.iter().filter_map(|row| match groups.get(&(&row.namespace, row.reason)) {
            Some(rows) if row.is_machine() && rows.len() > MAX_MACHINE_ROWS => std::ptr::eq(rows[0], row).then(|| {
                let names = format_list(rows.iter().map(|row| &row.name), 3);
                let note = get_note(row);
                let note = if note.is_empty() { note } else { format!("{names}; the first: {note}") };
                (cells(rows, format_count(rows.len(), "Machine")), note)
            }),
            _ => Some((cells(&[row], format!("{}/{}", row.kind, row.name)), get_note(row))),
        });
        page.add_table(["NAMESPACE", "DECLARATION", "NODES", "STATE"], rows);
    }
}

impl TaintNotice {
    fn format_line(&self) -> String {
        let cluster = self.cluster_name.as_ref().map_or_default(|name| format!("In cluster {name}, "));
        format!("{cluster}{}", self.message)
    }
}
