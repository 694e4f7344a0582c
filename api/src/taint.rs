use std::{fmt, ops::Deref};

use garde::Validate;
use k8s_openapi::api::core::v1::Taint;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::{
    reserved::{self, Usage},
    syntax,
};

/// The most entries that `taints`, `absentTaints` or `lift` may have.
pub const MAX_TAINTS: usize = 64;

/// What a taint does to Pods that do not tolerate it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize, JsonSchema)]
pub enum Effect {
    /// New Pods are not scheduled to the Node.
    NoSchedule,
    /// The scheduler avoids the Node if it can.
    PreferNoSchedule,
    /// New Pods are not scheduled to the Node, and running Pods are deleted.
    NoExecute,
}

impl Effect {
    /// Every effect.
    pub const ALL: [Self; 3] = [Self::NoSchedule, Self::PreferNoSchedule, Self::NoExecute];

    /// The effect with exactly this name.
    pub fn named(name: &str) -> Option<Self> {
        Self::ALL.into_iter().find(|effect| effect.as_str() == name)
    }

    /// The name on a Node.
    pub fn as_str(self) -> &'static str {
        match self {
            Self::NoSchedule => "NoSchedule",
            Self::PreferNoSchedule => "PreferNoSchedule",
            Self::NoExecute => "NoExecute",
        }
    }
}

impl fmt::Display for Effect {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.as_str())
    }
}

/// When a taint is put on its Node.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize, JsonSchema)]
pub enum Propagation {
    /// Kept on the Node for as long as it is declared.
    Always,
    /// Set once on a new Node, and then left for others to remove.
    OnInitialization,
}

/// A taint that a Node should have.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize, JsonSchema, Validate)]
pub struct MachineTaint {
    /// A name of at most 63 characters, after an optional DNS subdomain and "/", such as example.com/gpu.
    #[garde(custom(reserved::validate_key(Usage::Declared)))]
    #[schemars(length(min = 1, max = syntax::MAX_KEY_LENGTH), regex(pattern = syntax::KEY))]
    #[schemars(extend("x-kubernetes-validations" = reserved::build_key_rules(Usage::Declared)))]
    pub key: String,
    /// An optional label value, which tolerations can match.
    #[garde(inner(custom(syntax::validate_value)))]
    #[schemars(length(min = 1, max = syntax::MAX_NAME_LENGTH), regex(pattern = syntax::VALUE))]
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub value: Option<String>,
    /// NoSchedule prevents new Pods from being scheduled to the Node. PreferNoSchedule avoids the Node if possible.
    /// NoExecute also deletes running Pods that do not tolerate the taint.
    #[garde(skip)]
    pub effect: Effect,
    /// Always keeps the taint on the Node while it is declared. `OnInitialization` sets it once on a new Node, and
    /// leaves it for others to remove.
    #[garde(skip)]
    pub propagation: Propagation,
}

impl MachineTaint {
    /// A taint with no value that is kept on its Node.
    pub fn always(key: impl Into<String>, effect: Effect) -> Self {
        Self { key: key.into(), value: None, effect, propagation: Propagation::Always }
    }

    /// Returns true if both have the same taint ID (key and effect), of which a Node can have only one.
    pub fn same_slot(&self, other: &Self) -> bool {
        self.effect == other.effect && self.key == other.key
    }
}

impl From<MachineTaint> for Taint {
    fn from(taint: MachineTaint) -> Self {
        Self { key: taint.key, value: taint.value, effect: taint.effect.as_str().into(), time_added: None }
    }
}

impl From<&MachineTaint> for Taint {
    fn from(taint: &MachineTaint) -> Self {
        taint.clone().into()
    }
}

/// A taint that others set and that must be removed.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema, Validate)]
pub struct AbsentTaint {
    /// The key of the taint to remove.
    #[garde(custom(reserved::validate_key(Usage::Absent)))]
    #[schemars(length(min = 1, max = syntax::MAX_KEY_LENGTH), regex(pattern = syntax::KEY))]
    #[schemars(extend("x-kubernetes-validations" = reserved::build_key_rules(Usage::Absent)))]
    pub key: String,
    /// Remove only the taint with this effect. Without it, the key is removed with every effect.
    #[garde(skip)]
    #[serde(default, skip_serializing_if = "Option::is_none")]
    // The API server refuses null for a nullable enum, and drops it for any other.
    #[schemars(with = "Effect")]
    pub effect: Option<Effect>,
}

impl AbsentTaint {
    /// Whether this entry names the taint.
    pub fn names(&self, key: &str, effect: Effect) -> bool {
        self.key == key && self.effect.is_none_or(|own| own == effect)
    }
}

/// A list of 1 to 64 taints, each with a key and effect of its own.
///
/// It brings its schema, CEL rules included, into any CRD that has a field of this type:
///
/// ```
/// #[derive(serde::Deserialize, schemars::JsonSchema)]
/// struct ServerSpec {
///     taints: Option<taintsync_api::Taints>,
/// }
/// ```
///
/// An empty list is invalid, so "no taints" is `None`, and `taints.as_deref().unwrap_or_default()` gives a slice either
/// way. Building a list checks nothing; [`validation::taints`](crate::validation::taints) does.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema, Validate)]
#[garde(transparent)]
#[schemars(description = "The taints that the Node should have.")]
#[schemars(extend("x-kubernetes-list-type" = "map", "x-kubernetes-list-map-keys" = ["key", "effect"]))]
pub struct Taints(#[garde(length(min = 1, max = MAX_TAINTS), dive)] pub Vec<MachineTaint>);

impl Deref for Taints {
    type Target = [MachineTaint];

    fn deref(&self) -> &[MachineTaint] {
        &self.0
    }
}

impl From<Vec<MachineTaint>> for Taints {
    fn from(taints: Vec<MachineTaint>) -> Self {
        Self(taints)
    }
}

impl From<Taints> for Vec<MachineTaint> {
    fn from(taints: Taints) -> Self {
        taints.0
    }
}

impl FromIterator<MachineTaint> for Taints {
    fn from_iter<I: IntoIterator<Item = MachineTaint>>(taints: I) -> Self {
        Self(Vec::from_iter(taints))
    }
}

impl IntoIterator for Taints {
    type Item = MachineTaint;
    type IntoIter = std::vec::IntoIter<MachineTaint>;

    fn into_iter(self) -> Self::IntoIter {
        self.0.into_iter()
    }
}

impl<'a> IntoIterator for &'a Taints {
    type Item = &'a MachineTaint;
    type IntoIter = std::slice::Iter<'a, MachineTaint>;

    fn into_iter(self) -> Self::IntoIter {
        self.0.iter()
    }
}
