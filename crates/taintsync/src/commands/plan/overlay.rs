//! Overlays manifests on the stored declarations.

use std::{
    collections::{BTreeMap, BTreeSet, HashMap, HashSet},
    sync::Arc,
};

use anyhow::{Context, Result, ensure};
use clap::Args;
use serde::Deserialize;
use serde_json::Value;
use taintsync_api::{Kind, v1beta2::Reason, validation::FieldError};
use taintsync_controllers::inspect::DeclarationObject;
use taintsync_core::{
    Mode,
    decode::RawObject,
    model::{Declaration, ObjectRef, Origin, Scope},
};

use super::apply::simulate_apply;
use crate::{
    inspect::{Cluster, Session},
    manifest::{Document, Manifests, TAINT_ANNOTATIONS, fail_on_errors},
    output,
};

#[derive(Args)]
pub(super) struct OverlayFlags {
    /// The namespace of manifests that name none [default: the trusted one; for a workload cluster, the context's]
    #[arg(short, long, value_name = "NAME")]
    pub(super) namespace: Option<String>,
    /// Plan as deleted the stored declarations that the files lack
    #[arg(long)]
    pub(super) prune: bool,
    /// The workload cluster that the Nodes in the files are in
    #[arg(long, value_name = "NAME")]
    cluster: Option<String>,
}

type Key = (String, ObjectRef);

pub(super) struct Overlay<'a> {
    session: &'a Session,
    stored: BTreeMap<Key, StoredDeclaration>,
    /// The declarations that the files set (`Some`) or remove (`None`), by cluster.
    changes: BTreeMap<Scope, BTreeMap<ObjectRef, Option<Arc<Declaration>>>>,
    /// The Nodes in the files, and their cluster.
    relabelled: Option<(Scope, &'a [Document])>,
    /// The stored declarations that the files lack, as `namespace/Kind/name`.
    pub(super) unlisted: Vec<String>,
}

struct StoredDeclaration {
    found: DeclarationObject,
    scope: Scope,
    declaration: Arc<Declaration>,
}

impl<'a> Overlay<'a> {
    pub(super) async fn build(session: &'a Session, manifests: &'a Manifests, flags: &OverlayFlags) -> Result<Self> {
        let (stored, changes) = (BTreeMap::new(), BTreeMap::new());
        let mut overlay = Self { session, stored, changes, relabelled: None, unlisted: Vec::new() };
        let namespaces = resolve_namespaces(session, manifests, flags.namespace.as_deref());
        let mut needed: BTreeSet<_> = namespaces.iter().cloned().collect();
        if !manifests.nodes.is_empty() {
            let scope = session.resolve_scope(flags.cluster.as_deref(), flags.namespace.as_deref())?;
            needed.insert(scope.namespace.clone());
            overlay.changes.entry(scope.clone()).or_default();
            overlay.relabelled = Some((scope, &manifests.nodes));
        }
        let trusted = session.settings.local_scope().map(|scope| scope.namespace);
        for namespace in needed.iter().chain(&flags.namespace).chain(&trusted).collect::<BTreeSet<_>>() {
            match session.list_declarations(namespace, None).await {
                // This namespace would only contribute to a note.
                Err(_) if !flags.prune && !needed.contains(namespace) => {}
                objects => overlay.insert_stored(objects?),
            }
        }
        let listed = overlay.add_all(manifests, namespaces)?;
        if flags.prune || !manifests.documents.is_empty() {
            overlay.find_unlisted(&listed, flags.prune);
        }
        if flags.prune && overlay.changes.is_empty() {
            overlay.changes.extend(session.settings.local_scope().map(|scope| (scope, BTreeMap::new())));
        }
        ensure!(!overlay.changes.is_empty(), "nothing in the input declares taints in this --cluster-api mode");
        Ok(overlay)
    }

    pub(super) fn list_scopes(&self) -> impl Iterator<Item = &Scope> {
        self.changes.keys()
    }

    pub(super) fn add_stored(&self, cluster: &mut Cluster) {
        for stored in self.stored.values().filter(|stored| stored.scope == cluster.scope) {
            cluster.index.insert_declaration(stored.declaration.clone());
        }
    }

    /// Applies the files to `cluster`, and returns the changed declarations.
    pub(super) fn apply(&self, cluster: &mut Cluster) -> Result<BTreeSet<ObjectRef>> {
        let changes = self.changes.get(&cluster.scope).into_iter().flatten();
        for (id, declaration) in changes.clone() {
            match declaration {
                Some(declaration) => cluster.index.insert_declaration(declaration.clone()),
                None => cluster.index.remove_declaration(id),
            };
        }
        if let Some((_, nodes)) = self.relabelled.as_ref().filter(|(scope, _)| *scope == cluster.scope) {
            relabel_nodes(cluster, nodes)?;
        }
        Ok(changes.map(|(id, _)| id.clone()).collect())
    }

    fn insert_stored(&mut self, objects: Vec<DeclarationObject>) {
        for found in objects {
            let (scope, declaration) = self.session.decode(&found);
            self.stored.insert(build_key(&found), StoredDeclaration { found, scope, declaration: declaration.into() });
        }
    }

    fn add_all(&mut self, manifests: &Manifests, namespaces: Vec<String>) -> Result<HashSet<Key>> {
        let (mut errors, mut seen) = (Vec::new(), HashMap::new());
        for ((origin, document), namespace) in manifests.documents.iter().zip(namespaces) {
            let kind = document.get_str("kind");
            let mut object: RawObject = serde_json::from_str(&document.value.to_string())
                .with_context(|| format!("{}: cannot read the metadata of a {kind}", document.file.name))?;
            object.metadata.namespace.clone_from(&namespace);
            let earlier = seen.insert((*origin, kind, namespace, object.metadata.name.clone()), document);
            let added = check_duplicate(earlier, document).and_then(|()| self.add(*origin, document, object));
            errors.extend(added.err().map(|error| document.to_input_error(error)));
        }
        fail_on_errors(&errors)?;
        let key =
            |(origin, kind, namespace, name)| Some((namespace, ObjectRef { kind: Kind::named(kind)?, origin, name }));
        Ok(seen.into_keys().filter_map(key).collect())
    }

    fn add(&mut self, origin: Origin, document: &Document, object: RawObject) -> Result<(), FieldError> {
        let mode = self.session.settings.mode;
        let kind = Kind::named(document.get_str("kind")).filter(|kind| mode.kinds().contains(&(origin, *kind)));
        let spec = object.spec();
        let template = [&spec["template"], &spec["machineTemplate"]].into_iter().find(|template| template.is_object());
        let template_annotations = template.map_or(&Value::Null, |template| &template["metadata"]["annotations"]);
        let label = if origin == Origin::ClusterApi { get_machine_label(document.get_str("kind")) } else { None };
        if let (Some(label), Mode::Beside) = (label, mode) {
            self.annotate_machines(label, &object, template_annotations);
        }
        match (kind, mode) {
            (Some(kind), _) => self.upsert(DeclarationObject { origin, kind, object }, template_annotations),
            (None, Mode::Beside) if label.is_some() => Ok(()),
            _ if origin == Origin::ClusterApi && !document.value.to_string().contains("taints") => Ok(()),
            (_, Mode::Beside) => {
                Err(FieldError::new("kind", "plan cannot resolve this object's Machines; plan their MachineDeployment"))
            }
            _ => Err(FieldError::new("kind", "this would be ignored; pass --cluster-api as the controller has it")),
        }
    }

    fn upsert(&mut self, mut new: DeclarationObject, template_annotations: &Value) -> Result<(), FieldError> {
        if (new.origin, new.kind) == (Origin::ClusterApi, Kind::MachinePool)
            && TAINT_ANNOTATIONS.iter().any(|name| !template_annotations[name].is_null())
        {
            let message = "put taintsync's annotations on the MachinePool itself";
            return Err(FieldError::new("spec.template.metadata.annotations", message));
        }
        if let Some(old) = self.stored.get(&build_key(&new)) {
            new.object = simulate_apply(&old.found, new.object);
        }
        // If it moves to another cluster, the one that it leaves changes too.
        self.delete(&build_key(&new));
        let (scope, declaration) = self.session.decode(&new);
        if let Some(cause) = self.session.settings.check_scope(&scope) {
            let message = format!("in namespace {} this would be ignored: {cause}", scope.namespace);
            return Err(FieldError::new("metadata.namespace", message));
        }
        if let Some(cause) = declaration.freeze_cause().filter(|cause| cause.reason() == Reason::Invalid) {
            return Err(FieldError::new("spec", cause.to_string()));
        }
        self.changes.entry(scope).or_default().insert(declaration.id.clone(), Some(declaration.into()));
        Ok(())
    }

    fn delete(&mut self, key: &Key) {
        if let Some(old) = self.stored.get(key).filter(|old| self.session.settings.check_scope(&old.scope).is_none()) {
            self.changes.entry(old.scope.clone()).or_default().insert(old.declaration.id.clone(), None);
        }
    }

    /// Skips those with a controlling owner. With `prune`, deletes them and their dependents.
    fn find_unlisted(&mut self, listed: &HashSet<Key>, prune: bool) {
        let mut unlisted = BTreeSet::new();
        // Owners sort after what they own, and the garbage collector deletes that with them.
        for (key @ (namespace, id), stored) in self.stored.iter().rev() {
            let is_unlisted = match &stored.declaration.owner {
                Some(owner) => prune && unlisted.contains(&(namespace.clone(), owner.clone())),
                None => !listed.contains(key) && stored.found.object.metadata.controller().is_none(),
            };
            if is_unlisted && id.origin == Origin::Taintsync {
                unlisted.insert(key.clone());
            }
        }
        self.unlisted = unlisted.iter().map(|(namespace, id)| format!("{namespace}/{id}")).collect();
        if prune {
            for key in &unlisted {
                self.delete(key);
            }
        }
    }

    /// Propagates a template's annotations to its Machines, as Cluster API would.
    fn annotate_machines(&mut self, label: &str, group: &RawObject, template_annotations: &Value) {
        let machines = self.stored.values().map(|stored| &stored.found).filter(|found| {
            let meta = &found.object.metadata;
            (found.origin, found.kind) == (Origin::ClusterApi, Kind::Machine)
                && meta.namespace == group.metadata.namespace
                && meta.labels.get(label).is_some_and(|name| **name == *group.metadata.name)
        });
        for mut machine in machines.cloned() {
            let annotations = &mut machine.object.metadata.annotations;
            annotations.retain(|name, _| !TAINT_ANNOTATIONS.contains(&name.as_str()));
            let propagate = |name: &str| Some((name.to_owned(), template_annotations[name].as_str()?.to_owned()));
            annotations.extend(TAINT_ANNOTATIONS.into_iter().filter_map(propagate));
            let (scope, declaration) = self.session.decode(&machine);
            self.changes.entry(scope).or_default().insert(declaration.id.clone(), Some(declaration.into()));
        }
    }
}

fn build_key(DeclarationObject { origin, kind, object }: &DeclarationObject) -> Key {
    (object.metadata.namespace.clone(), ObjectRef { kind: *kind, origin: *origin, name: object.metadata.name.clone() })
}

/// A manifest for the local cluster defaults to the trusted namespace, since it is ignored elsewhere.
fn resolve_namespaces(session: &Session, manifests: &Manifests, default_namespace: Option<&str>) -> Vec<String> {
    let (trusted, mut is_assumed) = (&session.settings.trusted_namespace, false);
    let namespace_of = |(origin, document): &(Origin, Document)| {
        let is_local = *origin == Origin::Taintsync && document.value["spec"]["clusterName"].is_null();
        let named = document.value["metadata"]["namespace"].as_str().or(default_namespace);
        is_assumed |= named.is_none() && is_local;
        named.unwrap_or(if is_local { trusted } else { &session.namespace }).to_owned()
    };
    let namespaces = manifests.documents.iter().map(namespace_of).collect();
    if is_assumed && *trusted != session.namespace {
        let hint = format!("apply them with -n {trusted}");
        output::print_note(&format!("note: manifests with no namespace are planned in {trusted}; {hint}"));
    }
    namespaces
}

fn check_duplicate(earlier: Option<&Document>, document: &Document) -> Result<(), FieldError> {
    let Some(earlier) = earlier.filter(|earlier| earlier.value != document.value) else { return Ok(()) };
    let message = format!("{} has another {} with this name; rename one", earlier.file.name, document.get_str("kind"));
    Err(FieldError::new("metadata.name", message))
}

fn relabel_nodes(cluster: &mut Cluster, documents: &[Document]) -> Result<()> {
    let (mut errors, mut seen) = (Vec::new(), HashMap::new());
    for document in documents {
        let metadata = &document.value["metadata"];
        let name = metadata["name"].as_str().unwrap_or_default();
        let missing = || FieldError::new("metadata.name", format!("there is no Node {name}; plan only relabels Nodes"));
        let stored = check_duplicate(seen.insert(name, document), document)
            .and_then(|()| cluster.index.node(name).cloned().ok_or_else(missing));
        match stored {
            Ok(mut node) => {
                node.labels = Option::deserialize(&metadata["labels"])?.unwrap_or_default();
                cluster.index.insert_node(node);
            }
            Err(error) => errors.push(document.to_input_error(error)),
        }
    }
    fail_on_errors(&errors)
}

fn get_machine_label(kind: &str) -> Option<&'static str> {
    match kind {
        "MachineDeployment" => Some("cluster.x-k8s.io/deployment-name"),
        "MachineSet" => Some("cluster.x-k8s.io/set-name"),
        _ => kind.ends_with("ControlPlane").then_some("cluster.x-k8s.io/control-plane-name"),
    }
}
