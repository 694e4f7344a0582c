//! `taintsync explain`.

mod command;
mod node;
mod pod;
mod taint;

pub(crate) use self::command::Explain;
