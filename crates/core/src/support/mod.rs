//! Data structures and time handling that know nothing about taints.

mod backoff;
mod multi_map;
mod panic;
pub mod time;
mod timer_queue;

pub use self::{backoff::Backoff, multi_map::MultiMap, panic::get_panic_message, timer_queue::TimerQueue};
