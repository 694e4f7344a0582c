use garde::Validate;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::pod_rule::{MAX_POD_RULES, PodRule};

/// How a NoExecute taint that would delete Pods is rolled out.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema, Validate)]
#[serde(rename_all = "camelCase")]
pub struct Rollout {
    /// Paced (the default) evicts Pods Node by Node, and waits for PodDisruptionBudgets, for replacements, and for Pods
    /// that would not be recreated. `BudgetsOnly` waits only for PodDisruptionBudgets. Immediate taints all Nodes at
    /// once, and Kubernetes then deletes the Pods regardless of PodDisruptionBudgets.
    #[garde(skip)]
    #[serde(default, skip_serializing_if = "Option::is_none")]
    #[schemars(with = "Strategy")]
    pub strategy: Option<Strategy>,
    /// How many Nodes may drain concurrently. The default is 1.
    #[garde(range(min = 1))]
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub max_evicting_nodes: Option<i32>,
    /// Enabled (the default) starts a Paced drain only if its Pods fit on other Nodes. Disabled skips that check and
    /// keeps the pacing; use it if an autoscaler adds Nodes for Pending Pods.
    #[garde(skip)]
    #[serde(default, skip_serializing_if = "Option::is_none")]
    #[schemars(with = "CapacityCheck")]
    pub capacity_check: Option<CapacityCheck>,
    /// How many seconds a drain may make no progress before it is reported as Blocked, and another Node may drain
    /// instead. The default is 600.
    #[garde(range(min = 1))]
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub progress_deadline_seconds: Option<i32>,
    /// Cordons a draining Node instead of giving it the pending NoSchedule taint, for operators that move their Pods
    /// only off a cordoned Node. The default is false.
    #[garde(skip)]
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub cordon: Option<bool>,
    /// Up to 32 rules that override what a drain does with a Pod. The first rule that matches applies.
    #[garde(length(max = MAX_POD_RULES), dive)]
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub pod_rules: Option<Vec<PodRule>>,
}

impl Rollout {
    /// The strategy, which is [`Strategy::Paced`] unless another is given.
    pub fn strategy(&self) -> Strategy {
        self.strategy.unwrap_or(Strategy::Paced)
    }

    /// How many Nodes may drain concurrently, which is 1 unless more are allowed.
    pub fn limit(&self) -> usize {
        self.max_evicting_nodes.and_then(|nodes| usize::try_from(nodes).ok()).unwrap_or(1).max(1)
    }

    /// The capacity check, which is [`CapacityCheck::Enabled`] by default.
    pub fn capacity_check(&self) -> CapacityCheck {
        self.capacity_check.unwrap_or(CapacityCheck::Enabled)
    }
}

/// Whether a drain first checks that its Pods fit on other Nodes. The more cautious value sorts first.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize, JsonSchema)]
pub enum CapacityCheck {
    /// A Pod that fits on no other Node blocks the drain.
    Enabled,
    /// Pods are evicted without the check.
    Disabled,
}

/// What a rollout waits for. The strategies sort from the most cautious to the least.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize, JsonSchema)]
pub enum Strategy {
    /// PodDisruptionBudgets, replacements, and Pods that would not be recreated.
    Paced,
    /// PodDisruptionBudgets.
    BudgetsOnly,
    /// Nothing.
    Immediate,
}

/// Why the text of a [`Rollout`] could not be read. It says how to fix it.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("{0}")]
pub struct RolloutError(pub(crate) String);
