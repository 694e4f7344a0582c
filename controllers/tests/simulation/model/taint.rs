//! The taints that the simulation uses.

use std::fmt;

use serde_json::{Value, json};
use taintsync_api::{Effect, names};

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct TaintId {
    pub(crate) key: &'static str,
    pub(crate) effect: Effect,
}

/// The taints that are declared `Always`, or absent. The last two delete Pods.
pub(crate) const ALWAYS: [TaintId; 4] = [
    TaintId::new("a", Effect::NoSchedule),
    TaintId::new("b", Effect::NoSchedule),
    TaintId::new("a", Effect::NoExecute),
    TaintId::new("c", Effect::NoExecute),
];
/// A one-time taint that an agent removes.
pub(crate) const ONCE: TaintId = TaintId::new("once", Effect::NoSchedule);
/// A one-time taint that `lift` removes.
pub(crate) const DRIVER: TaintId = TaintId::new("driver", Effect::NoSchedule);
/// A taint that no declaration ever mentions.
pub(crate) const FOREIGN: TaintId = TaintId::new("theirs", Effect::NoSchedule);
pub(crate) const STARTUP: TaintId = TaintId::new(names::STARTUP_TAINT, Effect::NoSchedule);
/// Marks a queued or draining Node.
pub(crate) const QUEUED: TaintId = TaintId::new(names::PENDING_TAINT, Effect::PreferNoSchedule);
/// Marks a draining Node, unless the rollout cordons it.
pub(crate) const DRAINING: TaintId = TaintId::new(names::PENDING_TAINT, Effect::NoSchedule);

const VALUES: [&str; 4] = ["", "x", "y", "z"];

impl TaintId {
    const fn new(key: &'static str, effect: Effect) -> Self {
        Self { key, effect }
    }

    /// Panics if the simulation has no such taint.
    pub(crate) fn parse(key: &str, effect: &str) -> Self {
        let mut known_ids = ALWAYS.into_iter().chain([ONCE, DRIVER, FOREIGN, STARTUP, QUEUED, DRAINING]);
        known_ids
            .find(|id| id.key == key && id.effect.as_str() == effect)
            .unwrap_or_else(|| panic!("unknown taint {key}:{effect}"))
    }

    pub(crate) fn with_value(self, value: &'static str) -> Taint {
        Taint { id: self, value, time_added: None }
    }
}

impl fmt::Display for TaintId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}:{}", self.key, self.effect.as_str())
    }
}

#[derive(Clone, Debug)]
pub(crate) struct Taint {
    pub(crate) id: TaintId,
    pub(crate) value: &'static str,
    time_added: Option<String>,
}

impl Taint {
    pub(crate) fn from_json(json: &Value) -> Self {
        let get_field = |name| json[name].as_str().unwrap_or_default();
        Self {
            id: TaintId::parse(get_field("key"), get_field("effect")),
            value: VALUES.into_iter().find(|value| *value == get_field("value")).unwrap(),
            time_added: json["timeAdded"].as_str().map(String::from),
        }
    }

    pub(crate) fn to_json(&self) -> Value {
        let mut json = json!({"key": self.id.key, "effect": self.id.effect.as_str()});
        if !self.value.is_empty() {
            json["value"] = self.value.into();
        }
        if let Some(time_added) = &self.time_added {
            json["timeAdded"] = time_added.as_str().into();
        }
        json
    }
}

impl fmt::Display for Taint {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let separator = if self.value.is_empty() { "" } else { "=" };
        write!(f, "{}{separator}{}:{}", self.id.key, self.value, self.id.effect.as_str())
    }
}

/// One difference between two lists of taints.
pub(crate) enum TaintEdit {
    Add(Taint),
    ChangeValue(Taint),
    Remove(Taint),
}

impl TaintEdit {
    pub(crate) fn list_between(before: &[Taint], after: &[Taint]) -> Vec<Self> {
        let written = after.iter().filter_map(|new| match before.iter().find(|old| old.id == new.id) {
            None => Some(Self::Add(new.clone())),
            Some(old) => (old.value != new.value).then(|| Self::ChangeValue(new.clone())),
        });
        let removed = before.iter().filter(|old| after.iter().all(|new| new.id != old.id));
        written.chain(removed.cloned().map(Self::Remove)).collect()
    }

    pub(crate) fn taint(&self) -> &Taint {
        let (Self::Add(taint) | Self::ChangeValue(taint) | Self::Remove(taint)) = self;
        taint
    }

    /// The taint that the Node gets, unless this is a removal.
    pub(crate) fn written_taint(&self) -> Option<&Taint> {
        (!matches!(self, Self::Remove(_))).then(|| self.taint())
    }
}
