//! One module per subcommand.

mod explain;
mod import;
mod manifests;
mod plan;
mod run;
mod status;
mod validate;

pub(crate) use self::{
    explain::Explain, import::Import, manifests::Manifests, plan::Plan, run::Run, status::Status, validate::Validate,
};
