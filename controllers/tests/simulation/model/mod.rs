//! The simulated cluster's objects. The checks read only these, never the product's views of them.

pub(crate) mod annotations;
pub(crate) mod apps;
pub(crate) mod declaration;
pub(crate) mod node;
pub(crate) mod store;
pub(crate) mod taint;
pub(crate) mod workload;

pub(crate) type Name = std::rc::Rc<str>;
pub(crate) type Time = chrono::DateTime<chrono::Utc>;
