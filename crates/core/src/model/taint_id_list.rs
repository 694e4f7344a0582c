//! The format of the annotations that list taint IDs: `key:Effect` entries, sorted bytewise and joined by commas.

use taintsync_api::Effect;

use super::taint::TaintId;

/// Skips malformed entries, so that a damaged annotation causes no wrong removal.
pub fn parse(text: &str) -> impl Iterator<Item = TaintId<'_>> {
    text.split(',').filter_map(|entry| {
        let (key, effect) = entry.trim().rsplit_once(':')?;
        Some(TaintId { key: Some(key).filter(|key| !key.is_empty())?, effect: Effect::named(effect)? })
    })
}

pub fn format<'a>(ids: impl IntoIterator<Item = TaintId<'a>>) -> String {
    let mut entries: Vec<_> = ids.into_iter().map(|id| [id.key, ":", id.effect.as_str()].concat()).collect();
    entries.sort_unstable();
    entries.dedup();
    entries.join(",")
}
