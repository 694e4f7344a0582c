//! Reads documents from files, directories and standard input.

use std::{
    cell::OnceCell,
    fs,
    io::{self, Read},
    path::{Path, PathBuf},
    rc::Rc,
};

use anyhow::{Context, Result, ensure};
use encoding_rs::UTF_8;
use serde_saphyr::UserMessageFormatter;
use walkdir::WalkDir;

use super::{
    document::{Document, File, InputError},
    parser::Parser,
};

const MAX_FILE_SIZE: u64 = 32 << 20;

/// Reads files. The size limits apply to all of them together.
#[derive(Default)]
pub(crate) struct FileReader(Parser);

pub(crate) struct ParsedFile {
    pub(crate) file: Rc<File>,
    pub(crate) documents: Vec<Document>,
    /// The syntax or encoding error at which parsing stopped.
    pub(crate) error: Option<InputError>,
}

impl FileReader {
    pub(crate) fn read_file(&mut self, path: &Path) -> Result<ParsedFile> {
        let (name, bytes) = (get_display_name(path), read_with_limit(path)?);
        ensure!(bytes.len() as u64 <= MAX_FILE_SIZE, "{name} is larger than {} MiB; split it", MAX_FILE_SIZE >> 20);
        self.read_bytes(name, &bytes)
    }

    pub(crate) fn read_bytes(&mut self, name: String, bytes: &[u8]) -> Result<ParsedFile> {
        let (text, _, is_malformed) = UTF_8.decode(bytes);
        let (values, error) = self.0.parse(&text).with_context(|| name.clone())?;
        let find_line_with =
            |needle: char| (1..).zip(text.lines()).find_map(|(number, line)| line.contains(needle).then_some(number));
        let problem = if is_malformed {
            let line = find_line_with(char::REPLACEMENT_CHARACTER).unwrap_or(1);
            Some((line, "this is not UTF-8; save the file as UTF-8".into()))
        } else {
            error.map(|error| {
                // Text pasted from a web page may contain U+00A0, which looks like a space.
                let hint = find_line_with('\u{a0}').map(|line| format!("; line {line} has a no-break space"));
                let message = error.render_with_formatter(&UserMessageFormatter) + &hint.unwrap_or_default();
                (error.location().map_or(1, |location| location.line()), message)
            })
        };
        let error =
            problem.map(|(line, message)| InputError { file: name.clone(), line, field: String::new(), message });
        let file = Rc::new(File { name, text: text.into(), document_count: values.len(), outlines: OnceCell::new() });
        let mut documents = Vec::new();
        for (index, value) in values.into_iter().enumerate() {
            Document { value, file: file.clone(), index, prefix: String::new() }.flatten_lists(&mut documents);
        }
        Ok(ParsedFile { file, documents, error })
    }

    /// Counts reused values against the limits, like those of a YAML alias.
    pub(crate) fn count_values(&mut self, values: usize) -> Result<()> {
        self.0.count_values(values)
    }
}

pub(crate) fn read_documents(paths: &[PathBuf]) -> Result<(Vec<Document>, Vec<InputError>)> {
    let (mut reader, mut documents, mut errors) = (FileReader::default(), Vec::new(), Vec::new());
    for argument in paths {
        for path in expand_path(argument)?.iter().filter(|path| *path == argument || has_yaml_extension(path)) {
            let contents = reader.read_file(path)?;
            documents.extend(contents.documents);
            errors.extend(contents.error);
        }
    }
    Ok((documents, errors))
}

/// Returns `path` if it is a file, or else the files below it that are not hidden.
pub(crate) fn expand_path(path: &Path) -> Result<Vec<PathBuf>> {
    if !path.is_dir() {
        return Ok(vec![path.into()]);
    }
    let is_visible =
        |entry: &walkdir::DirEntry| entry.depth() == 0 || !entry.file_name().as_encoded_bytes().starts_with(b".");
    let entries = WalkDir::new(path).follow_links(true).sort_by_file_name().into_iter().filter_entry(is_visible);
    let paths = entries.map(|entry| Ok(entry?.into_path())).collect::<Result<Vec<_>>>()?;
    Ok(paths.into_iter().filter(|path| path.is_file()).collect())
}

pub(crate) fn has_yaml_extension(path: &Path) -> bool {
    path.extension().is_some_and(|own| ["yaml", "yml", "json"].iter().any(|known| own.eq_ignore_ascii_case(known)))
}

pub(crate) fn read_text_file(path: &Path) -> Result<String> {
    Ok(UTF_8.decode(&read_with_limit(path)?).0.into())
}

fn get_display_name(path: &Path) -> String {
    if path == "-" { "<stdin>".into() } else { path.display().to_string() }
}

/// Reads at most `MAX_FILE_SIZE + 1` bytes, so that the caller can detect a larger file.
fn read_with_limit(path: &Path) -> Result<Vec<u8>> {
    let source: io::Result<Box<dyn Read>> =
        if path == "-" { Ok(Box::new(io::stdin())) } else { fs::File::open(path).map(|file| Box::new(file) as _) };
    let mut bytes = Vec::new();
    let result = source.and_then(|source| source.take(MAX_FILE_SIZE + 1).read_to_end(&mut bytes));
    result.with_context(|| format!("cannot read {}", get_display_name(path)))?;
    Ok(bytes)
}
