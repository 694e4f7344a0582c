//! kubeadm's configs, on their own or inside Cluster API's objects.

use taintsync_api::names::CONTROL_PLANE_ROLE;

use super::{config::Config, field::Field};

pub(super) fn read(config: &mut Config, root: &Field<'_>) {
    read_registration(config, root);
    let is_control_plane =
        root.get_path("kind").get_str() == "InitConfiguration" || root.get_path("controlPlane").is_set();
    config.omits_control_plane_taint |= is_control_plane && drops_default_taint(root);
}

/// Returns `None` unless the object's kind contains kubeadm configs.
pub(super) fn read_cluster_api(root: &Field<'_>) -> Option<Config> {
    let kind = root.get_path("kind").get_str();
    let spec = root.get_path(match kind {
        "KubeadmConfig" => "spec",
        "KubeadmConfigTemplate" => "spec.template.spec",
        "KubeadmControlPlane" => "spec.kubeadmConfigSpec",
        "KubeadmControlPlaneTemplate" => "spec.template.spec.kubeadmConfigSpec",
        _ => return None,
    });
    root.get_path("metadata").mark_read();
    let object = format!("{kind} {}", root.get_path("metadata.name").get_str());
    let mut config = Config::new(format!("{}: {object}", root.get_file_name()));
    let (init, join) = (spec.get_path("initConfiguration"), spec.get_path("joinConfiguration"));
    read_registration(&mut config, &init);
    read_registration(&mut config, &join);
    // One manifest serves the first Node and those that join it, so the default taint goes only if it does for all.
    let joins_control_plane = kind.starts_with("KubeadmControlPlane") || join.get_path("controlPlane").is_set();
    let sections = match (joins_control_plane, join.is_set()) {
        (true, _) => vec![init, join],
        (false, false) => vec![init],
        (false, true) => Vec::new(),
    };
    let sections: Vec<_> = sections.into_iter().filter(Field::is_set).collect();
    config.omits_control_plane_taint = !sections.is_empty() && sections.iter().all(drops_default_taint);
    config.object = config.has_taints().then_some(object);
    Some(config)
}

fn read_registration(config: &mut Config, section: &Field<'_>) {
    config.read_name(&section.get_path("nodeRegistration.name"));
    config.read_registered(&section.get_path("nodeRegistration.taints"));
    // A map up to kubeadm's v1beta3 and Cluster API's v1beta1, and then a list of names and values.
    let flags = section.get_path("nodeRegistration.kubeletExtraArgs");
    for (name, value) in flags.list_children() {
        config.read_flag_field(name, &value);
    }
    for flag in flags.list_items() {
        flag.get_path("name").mark_read();
        config.read_flag_field(flag.get_path("name").get_str(), &flag.get_path("value"));
    }
}

/// Any list, even an empty one, replaces the control plane's default taint.
fn drops_default_taint(section: &Field<'_>) -> bool {
    let taints = section.get_path("nodeRegistration.taints").value.as_array();
    taints.is_some_and(|taints| taints.iter().all(|taint| taint["key"] != CONTROL_PLANE_ROLE))
}
