//! Long tests. They run briefly with the others, and at full size with `TAINTSYNC_SOAK=1`.

mod faults;
mod memory;
mod parsers;

fn size(brief: usize, full: usize) -> usize {
    if std::env::var_os("TAINTSYNC_SOAK").is_some() { full } else { brief }
}
