//! For lifecycle controllers that copy templates down to their children, as Cluster API does.

use serde::Serialize;
use serde_json::Value;
use taintsync_api::{MAX_TAINTS, MachineTaint};

use super::{taint::TaintId, taint_id_list};

/// The `record` of a child that has been synced and has no copies. An empty `record` means that it never was.
const NO_COPIES: &str = "none";
/// The lists that change in place.
const LISTS: [&str; 3] = ["taints", "absentTaints", "lift"];

/// A child's list, in sync with its template.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Inherited {
    /// The list to give the child.
    pub taints: Vec<MachineTaint>,
    /// Which entries are copies. Store it with the child, and pass it back next time.
    pub record: String,
    /// The template's entries that would exceed the limit of 64 in the child. Report them.
    pub left_out: Vec<MachineTaint>,
}

/// Syncs a child's list with its template. Copies are updated and removed with the template's entries. An entry that a
/// user added to the child is kept, even if the template has the same key and effect.
///
/// The first time, pass an empty `record`. Entries that equal the template's then count as copies, since the child was
/// most likely created from it.
///
/// ```
/// use taintsync_api::{Effect, MachineTaint};
/// use taintsync_core::inherit::inherit;
///
/// let [own, old, new] = ["own", "old", "new"].map(|key| MachineTaint::always(key, Effect::NoSchedule));
/// let first = inherit(&[old], &[own.clone()], "");
/// let second = inherit(&[new.clone()], &first.taints, &first.record);
/// assert_eq!(second.taints, [own, new]);
/// ```
pub fn inherit(template: &[MachineTaint], child: &[MachineTaint], record: &str) -> Inherited {
    let is_copy = |entry: &MachineTaint| {
        if record.is_empty() {
            template.contains(entry)
        } else {
            taint_id_list::parse(record).any(|id| id == entry.into())
        }
    };
    let is_childs_own = |taint: &MachineTaint| child.iter().any(|entry| entry.same_slot(taint) && !is_copy(entry));
    let copies: Vec<_> = template.iter().filter(|taint| !is_childs_own(taint)).collect();
    let mut taints: Vec<_> = merge(&copies, child, record).into_iter().cloned().collect();
    // New copies come last, and only they can be left out.
    let kept = taints.iter().take_while(|taint| child.iter().any(|entry| entry.same_slot(taint))).count();
    let left_out = taints.split_off(MAX_TAINTS.max(kept).min(taints.len()));
    let record = taint_id_list::format(copies.into_iter().filter(|copy| !left_out.contains(copy)).map(TaintId::from));
    Inherited { taints, record: if record.is_empty() { NO_COPIES.into() } else { record }, left_out }
}

/// As [`inherit`], but as in Cluster API the template also replaces an entry that a user added to the child.
pub(crate) fn overwrite(template: &[MachineTaint], child: &[MachineTaint], record: &str) -> Inherited {
    let template: Vec<_> = template.iter().collect();
    Inherited {
        taints: merge(&template, child, record).into_iter().cloned().collect(),
        record: taint_id_list::format(template.into_iter().map(TaintId::from)),
        left_out: Vec::new(),
    }
}

/// Updates or removes the copies in `child`, which `record` lists, and appends the new entries of `template`.
pub(crate) fn merge<'a>(
    template: &[&'a MachineTaint],
    child: &'a [MachineTaint],
    record: &str,
) -> Vec<&'a MachineTaint> {
    let copies: Vec<_> = taint_id_list::parse(record).collect();
    let kept = child.iter().filter_map(|entry| {
        let current = template.iter().copied().find(|taint| taint.same_slot(entry));
        current.or((!copies.contains(&entry.into())).then_some(entry))
    });
    let new = template.iter().copied().filter(|taint| child.iter().all(|entry| !entry.same_slot(taint)));
    kept.chain(new).collect()
}

/// Whether two machine templates are equal but for `taints`, `absentTaints` and `lift`, at the top or under `spec`, so
/// that going from one to the other needs no rollout. For any other path, use [`needs_no_rollout_at`].
///
/// ```
/// # use serde_json::json;
/// # use taintsync_core::inherit::needs_no_rollout;
/// let old = json!({"spec": {"version": "v1.34.0"}});
/// assert!(needs_no_rollout(&old, &json!({"spec": {"version": "v1.34.0", "taints": [{"key": "gpu"}]}}))?);
/// assert!(!needs_no_rollout(&old, &json!({"spec": {"version": "v1.35.0"}}))?);
/// # Ok::<(), serde_json::Error>(())
/// ```
pub fn needs_no_rollout<T: Serialize>(old: &T, new: &T) -> serde_json::Result<bool> {
    are_equal_without(old, new, &LISTS.iter().flat_map(|list| [vec![*list], vec!["spec", list]]).collect::<Vec<_>>())
}

/// Whether two machine templates are equal but for the field at `path`: your list of taints, or an object that contains
/// only what changes in place.
///
/// ```
/// # use serde_json::json;
/// # use taintsync_core::inherit::needs_no_rollout_at;
/// let (old, new) = (json!({"image": "a"}), json!({"image": "a", "node": {"taints": [{"key": "gpu"}]}}));
/// assert!(needs_no_rollout_at(&old, &new, &["node", "taints"])?);
/// # Ok::<(), serde_json::Error>(())
/// ```
pub fn needs_no_rollout_at<T: Serialize>(old: &T, new: &T, path: &[&str]) -> serde_json::Result<bool> {
    are_equal_without(old, new, &[path.to_vec()])
}

fn are_equal_without<T: Serialize>(old: &T, new: &T, paths: &[Vec<&str>]) -> serde_json::Result<bool> {
    let (mut old, mut new) = (serde_json::to_value(old)?, serde_json::to_value(new)?);
    for path in paths {
        remove_field(&mut old, path);
        remove_field(&mut new, path);
    }
    Ok(old == new)
}

/// Removes a field, and the parents that become empty.
fn remove_field(value: &mut Value, path: &[&str]) {
    let (Some(fields), Some((name, rest))) = (value.as_object_mut(), path.split_first()) else { return };
    let Some(field) = fields.get_mut(*name) else { return };
    remove_field(field, rest);
    if rest.is_empty() || field.is_null() || field.as_object().is_some_and(serde_json::Map::is_empty) {
        fields.remove(*name);
    }
}
