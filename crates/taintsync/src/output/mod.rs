//! All output goes through this module, which escapes text from clusters and files for the terminal.

mod page;
mod print;
mod text;

pub(crate) use self::{
    page::{Page, wrap_line},
    print::{OutputFlags, Report, print, print_json, print_note, print_text, print_yaml},
    text::{format_count, format_list},
};
