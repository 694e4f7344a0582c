//! `taintsync status`.

mod cache;
mod command;
mod overview;
mod target;
mod text;

pub(crate) use self::command::Status;
