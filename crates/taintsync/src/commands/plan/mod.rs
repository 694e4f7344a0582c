//! `taintsync plan`.

mod apply;
mod command;
mod comparison;
mod forecast;
mod gate;
mod lifts;
mod overlay;
mod report;
mod workloads;

pub(crate) use self::command::Plan;
