//! The types that decisions read. A `...View` holds only the fields of a Kubernetes object that a decision needs.

mod conventions;
mod custom;
mod declaration;
mod diagnostic;
pub mod inherit;
mod metadata;
mod node;
mod object_ref;
mod pdb;
mod placement;
mod pod;
mod pod_constraints;
mod provenance;
mod requirement;
mod resources;
mod rules;
mod storage;
mod taint;
pub mod taint_id_list;
mod workload;
mod workload_view;

pub(crate) use self::metadata::Condition;
pub use self::{
    conventions::{Conventions, DomainError, Names, Profile},
    custom::{CustomKind, Declared, DeclaresTaints},
    declaration::{Declaration, DeclarationState, DrainSettings, ExternalManager, NodeTarget, TaintSource},
    diagnostic::{Cause, Diagnostic, FreezeCause, MissingNode, Orphan, Problem, TaintManager},
    metadata::{Metadata, Name, OwnerReference},
    node::{ManagedNodeFields, NodeView, SharedNodeFields},
    object_ref::{ObjectRef, Origin, Scope},
    pdb::Pdb,
    placement::{NodeAffinity, Placement, TaintEviction, Toleration},
    pod::{EvictionPolicy, PodPhase, PodRole, PodTemplate, PodView},
    pod_constraints::{HostPort, PodAffinityTerm},
    provenance::{Provenance, ProvenanceEntry, ScopeUids},
    resources::{POD_COUNT, Resources},
    rules::{Mode, Rules},
    storage::{ClaimView, VolumeView},
    taint::{Edit, Taint, TaintId},
    workload::{Workload, WorkloadKind},
    workload_view::WorkloadView,
};
