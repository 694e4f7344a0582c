//! `taintsync run`.

mod certificates;
mod command;
mod logging;
mod server;
mod webhooks;

pub(crate) use self::command::Run;
