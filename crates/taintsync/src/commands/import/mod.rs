//! `taintsync import`.

mod command;
mod config;
mod field;
mod files;
mod k3s;
mod kubeadm;
mod managed_elsewhere;
mod mentions;
mod nodes;
mod talhelper;
mod talos;

pub(crate) use self::command::Import;
