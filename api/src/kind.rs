use std::fmt;

/// The four kinds, from the most specific to the least.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum Kind {
    /// Selects one Node.
    Machine,
    /// Selects Machines.
    MachineSet,
    /// Selects MachineSets, and Machines that no MachineSet selects.
    MachineDeployment,
    /// Selects Nodes directly.
    MachinePool,
}

impl Kind {
    /// Every kind, in order.
    pub const ALL: [Self; 4] = [Self::Machine, Self::MachineSet, Self::MachineDeployment, Self::MachinePool];

    /// The kind with this name.
    pub fn named(name: &str) -> Option<Self> {
        Self::ALL.into_iter().find(|kind| kind.as_str() == name)
    }

    /// The name in a manifest.
    pub fn as_str(self) -> &'static str {
        match self {
            Self::Machine => "Machine",
            Self::MachineSet => "MachineSet",
            Self::MachineDeployment => "MachineDeployment",
            Self::MachinePool => "MachinePool",
        }
    }

    /// The name in a URL.
    pub fn plural(self) -> &'static str {
        match self {
            Self::Machine => "machines",
            Self::MachineSet => "machinesets",
            Self::MachineDeployment => "machinedeployments",
            Self::MachinePool => "machinepools",
        }
    }

    /// Whether an object of this kind has those of the other kind that it owns as its members.
    pub fn can_own(self, other: Self) -> bool {
        other < self && self != Self::MachinePool
    }

    /// The path of the object that contains `taints`, `absentTaints` and `lift`.
    #[doc(hidden)]
    pub fn taints_parent(self) -> &'static [&'static str] {
        if self == Self::Machine { &["spec"] } else { &["spec", "template", "spec"] }
    }
}

impl fmt::Display for Kind {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.as_str())
    }
}
