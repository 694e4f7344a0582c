use std::fmt::{Display, Write};

use anstyle::Style;

use super::text::{Newlines, escape};

const WIDTH: usize = 80;
const MAX_SECTION_LINES: usize = 10;

/// A human-readable report, wrapped at `WIDTH` columns.
#[derive(Default)]
pub(crate) struct Page(pub(super) String);

impl Page {
    pub(crate) fn add_line(&mut self, indent: usize, text: impl Display) {
        self.add_styled(Style::new(), indent, text);
    }

    pub(crate) fn add_heading(&mut self, text: impl Display) {
        self.add_blank_line();
        self.add_styled(Style::new().bold(), 0, text);
    }

    /// Continuation lines get a hanging indent.
    pub(crate) fn add_styled(&mut self, style: Style, indent: usize, text: impl Display) {
        self.add_wrapped(style, [indent, indent + 2], text);
    }

    pub(crate) fn add_paragraph(&mut self, indent: usize, text: impl Display) {
        self.add_wrapped(Style::new(), [indent; 2], text);
    }

    fn add_wrapped(&mut self, style: Style, indents: [usize; 2], text: impl Display) {
        let [first, rest] = indents.map(|indent| " ".repeat(indent));
        let options = textwrap::Options::new(WIDTH).initial_indent(&first).subsequent_indent(&rest);
        // A name that is broken across lines cannot be copied or searched for.
        let options = options.break_words(false).word_splitter(textwrap::WordSplitter::NoHyphenation);
        for line in textwrap::wrap(&escape(&text.to_string(), Newlines::Escape), options) {
            let _ = writeln!(self.0, "{style}{line}{style:#}");
        }
    }

    /// One line, however long, for editors and grep.
    pub(crate) fn add_unwrapped(&mut self, text: impl Display) {
        let _ = writeln!(self.0, "{}", escape(&text.to_string(), Newlines::Escape));
    }

    /// Each row is its cells, and a note to print below it.
    pub(crate) fn add_table<const N: usize>(
        &mut self,
        header: [&str; N],
        rows: impl Iterator<Item = ([String; N], String)>,
    ) {
        let rows: Vec<_> = rows.collect();
        let mut table = comfy_table::Table::new();
        table.load_style(comfy_table::presets::NOTHING).set_header(header);
        table.add_rows(rows.iter().map(|(cells, _)| cells.iter().map(|cell| escape(cell, Newlines::Escape))));
        for column in table.column_iter_mut() {
            column.set_padding((0, 2));
        }
        let notes = std::iter::once("").chain(rows.iter().map(|(_, note)| note.as_str()));
        for (line, note) in table.lines().zip(notes) {
            self.add_unwrapped(line.trim_end());
            if !note.is_empty() {
                self.add_wrapped(Style::new().dimmed(), [2; 2], note);
            }
        }
    }

    /// Adds `title` and up to `MAX_SECTION_LINES` lines, or nothing if `lines` is empty.
    pub(crate) fn add_section(&mut self, title: impl Display, lines: impl IntoIterator<Item = impl Display>) {
        let mut lines = lines.into_iter().peekable();
        if lines.peek().is_some() {
            self.add_heading(title);
        }
        for line in lines.by_ref().take(MAX_SECTION_LINES) {
            self.add_line(2, line);
        }
        if let rest @ 1.. = lines.count() {
            self.add_line(2, format!("and {rest} more; -o json has them all"));
        }
    }

    /// Truncates to whole lines within `max_bytes`. Text in a code block cannot become a link, a mention or HTML.
    pub(crate) fn to_code_block(&self, max_bytes: usize) -> String {
        let mut text = anstream::adapter::strip_str(&self.0).to_string();
        if text.len() > max_bytes {
            text.truncate(text[..text.floor_char_boundary(max_bytes)].rfind('\n').map_or(0, |end| end + 1));
            text.push_str("(cut short; -o json has it all)\n");
        }
        // The fence must be longer than any run of backticks inside it.
        let longest_run = text.split(|character| character != '`').map(str::len).max().unwrap_or(0);
        let fence = "`".repeat(longest_run.max(2) + 1);
        format!("{fence}diff\n{text}{fence}\n")
    }

    pub(crate) fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    pub(crate) fn add_blank_line(&mut self) {
        if !self.0.is_empty() {
            self.0.push('\n');
        }
    }
}

pub(crate) fn wrap_line(text: &str) -> String {
    let mut page = Page::default();
    page.add_line(0, text);
    page.0.trim_end().into()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_code_block_is_truncated_and_cannot_be_closed_by_its_content() {
        let mut page = Page::default();
        page.add_heading("````");
        page.add_line(0, "@everyone\n```");
        assert_eq!(page.to_code_block(100), "`````diff\n````\n@everyone\\u000a```\n`````\n");
        assert_eq!(page.to_code_block(8), "`````diff\n````\n(cut short; -o json has it all)\n`````\n");
    }
}
