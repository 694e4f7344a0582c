use std::fmt;

use serde::{Deserialize, Serialize};
use taintsync_api::{Effect, MachineTaint, names::cluster_api::OUTDATED_TAINT, text};

/// An entry of a Node's `spec.taints`.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Taint {
    /// Its key.
    pub key: String,
    /// Its value, empty if it has none.
    #[serde(default, skip_serializing_if = "String::is_empty")]
    pub value: String,
    /// Its effect.
    pub effect: Effect,
    /// `timeAdded`, kept as text so that it is written back unchanged.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub time_added: Option<String>,
}

impl Taint {
    /// A taint with no value.
    pub fn new(key: &str, effect: Effect) -> Self {
        Self { key: key.into(), value: String::new(), effect, time_added: None }
    }

    #[doc(hidden)]
    pub fn id(&self) -> TaintId<'_> {
        TaintId { key: &self.key, effect: self.effect }
    }

    #[doc(hidden)]
    pub fn has_value_of(&self, declared: &MachineTaint) -> bool {
        self.value == declared.value.as_deref().unwrap_or_default()
    }
}

impl From<&MachineTaint> for Taint {
    fn from(declared: &MachineTaint) -> Self {
        Self { value: declared.value.clone().unwrap_or_default(), ..Self::new(&declared.key, declared.effect) }
    }
}

impl From<TaintId<'_>> for Taint {
    fn from(id: TaintId<'_>) -> Self {
        Self::new(id.key, id.effect)
    }
}

impl fmt::Display for Taint {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        text::write(f, &self.key, Some(&*self.value).filter(|value| !value.is_empty()), self.effect)
    }
}

/// A key and an effect. A Node has at most one taint with each ID.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct TaintId<'a> {
    pub key: &'a str,
    pub effect: Effect,
}

impl TaintId<'static> {
    pub(crate) const OUTDATED_REVISION: Self = Self { key: OUTDATED_TAINT, effect: Effect::PreferNoSchedule };
}

impl<'a> From<&'a MachineTaint> for TaintId<'a> {
    fn from(declared: &'a MachineTaint) -> Self {
        Self { key: &declared.key, effect: declared.effect }
    }
}

impl fmt::Display for TaintId<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        text::write(f, self.key, None, self.effect)
    }
}

/// One difference between two lists of taints.
#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
#[serde(tag = "action", rename_all = "camelCase")]
pub enum Edit {
    /// A taint is added.
    Add(Taint),
    /// A taint gets another value.
    Change {
        /// The taint with its new value.
        #[serde(flatten)]
        taint: Taint,
        /// The previous value.
        was: String,
    },
    /// A taint is removed.
    Remove(Taint),
}

impl Edit {
    /// Returns the edits that turn `before` into `after`.
    pub fn between(before: &[Taint], after: &[Taint]) -> Vec<Self> {
        // Most taints keep their index, and skipping those avoids a search for each.
        fn skip_unchanged<'a>(own: &'a [Taint], other: &'a [Taint]) -> impl Iterator<Item = &'a Taint> {
            own.iter().enumerate().filter(|(index, taint)| other.get(*index) != Some(taint)).map(|(_, taint)| taint)
        }
        let set =
            skip_unchanged(after, before).filter_map(|new| match before.iter().find(|old| old.id() == new.id()) {
                None => Some(Self::Add(new.clone())),
                Some(old) if old.value != new.value => {
                    Some(Self::Change { taint: new.clone(), was: old.value.clone() })
                }
                Some(_) => None,
            });
        let removed = skip_unchanged(before, after).filter(|old| after.iter().all(|new| new.id() != old.id()));
        set.chain(removed.cloned().map(Self::Remove)).collect()
    }

    /// The taint that is added, changed or removed.
    pub fn taint(&self) -> &Taint {
        let (Self::Add(taint) | Self::Change { taint, .. } | Self::Remove(taint)) = self;
        taint
    }

    /// The taint that the Node gets, unless this is a removal.
    pub fn sets(&self) -> Option<&Taint> {
        match self {
            Self::Add(taint) | Self::Change { taint, .. } => Some(taint),
            Self::Remove(_) => None,
        }
    }
}

impl fmt::Display for Edit {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Add(taint) => write!(f, "+ {taint}"),
            Self::Change { taint, was } if was.is_empty() => write!(f, "~ {taint} (had no value)"),
            Self::Change { taint, was } => write!(f, "~ {taint} (was {was})"),
            Self::Remove(taint) => write!(f, "- {taint}"),
        }
    }
}
