//! Running the C preprocessor over a program, for `-C`.
//!
//! Its output says in lines such as `# 12 "x.d"` where the text that follows came from. Each file's
//! text is put back together with every line at its own number, so that a message names the line
//! that the user wrote, and shows it with its macros expanded.

use super::lexer::Lexed;
use crate::script::diagnostic::{Diagnostic, Result, SourceMap, read_source};
use rustc_hash::FxHashMap;
use std::ffi::OsString;
use std::io::{Seek, Write};
use std::ops::Range;
use std::path::Path;
use std::process::{Command, Stdio};

/// Lines are padded up to their numbers, and `#line` can give any number.
const MAX_PADDING_LINES: usize = 16 << 20;

/// What cpp calls its input.
const STDIN: &str = "<stdin>";

pub struct CppCommand {
    pub program: OsString,
    pub flags: Vec<OsString>,
}

/// One inclusion of a file.
struct Reassembled {
    name: String,
    text: Vec<u8>,
    /// The number of the line that would be added next.
    next_line: usize,
}

/// The tokens of the program that messages call `name`, after preprocessing.
pub fn preprocess(cpp: &CppCommand, name: &str, text: &[u8], sources: &SourceMap) -> Result<Lexed> {
    let output = run(cpp, name, text).map_err(|why| Diagnostic::semantic(None, why))?;
    let mut files = vec![Reassembled {
        name: name.to_owned(),
        text: Vec::new(),
        next_line: 1,
    }];
    // The index of each file's latest inclusion.
    let mut latest = FxHashMap::from_iter([(name.to_owned(), 0)]);
    let mut parts: Vec<(usize, Range<usize>)> = vec![(0, 0..0)];
    let mut padding_left = MAX_PADDING_LINES;
    for line in output.split_inclusive(|&byte| byte == b'\n') {
        let Some((number, file_name)) = line_marker(line) else {
            let (index, range) = parts.last_mut().expect("there is one from the start");
            let file = &mut files[*index];
            file.text.extend_from_slice(line);
            file.next_line += 1;
            range.end = file.text.len();
            continue;
        };
        let file_name = if file_name == STDIN { name } else { &file_name };
        let continued = latest
            .get(file_name)
            .copied()
            .filter(|&index| files[index].next_line <= number);
        let index = continued.unwrap_or_else(|| {
            latest.insert(file_name.to_owned(), files.len());
            files.push(Reassembled {
                name: file_name.to_owned(),
                text: Vec::new(),
                next_line: 1,
            });
            files.len() - 1
        });
        let file = &mut files[index];
        let padding = number.saturating_sub(file.next_line).min(padding_left);
        padding_left -= padding;
        file.text.extend(std::iter::repeat_n(b'\n', padding));
        file.next_line += padding;
        parts.push((index, file.text.len()..file.text.len()));
    }
    let ids: Vec<_> = files
        .iter()
        .map(|file| sources.add(&file.name, &file.text))
        .collect();
    let mut lexed = Lexed::default();
    for (index, range) in parts {
        lexed.add(ids[index], &files[index].text, range)?;
    }
    Ok(lexed.ended(ids[0]))
}

/// The number and the file of a line such as `# 12 "x.d" 2`.
fn line_marker(line: &[u8]) -> Option<(usize, String)> {
    let line = String::from_utf8_lossy(line.strip_prefix(b"# ")?);
    let (number, rest) = line.split_once(" \"")?;
    Some((number.parse().ok()?, rest.rsplit_once('"')?.0.to_owned()))
}

/// The output of cpp. Its messages go straight to stderr.
fn run(cpp: &CppCommand, name: &str, text: &[u8]) -> std::result::Result<Vec<u8>, String> {
    // A `#!` line is no directive. Its newline stays, so that the others keep their numbers.
    let mut text = text;
    if text.starts_with(b"#!") {
        text = &text[memchr::memchr(b'\n', text).unwrap_or(text.len())..];
    }
    let write_input = || {
        let mut input = tempfile::tempfile()?;
        writeln!(input, "#line 1 {name:?}")?;
        input.write_all(text)?;
        input.rewind()?;
        std::io::Result::Ok(input)
    };
    let input = write_input().map_err(|error| format!("cannot write a file for cpp: {error}"))?;
    let mut command = Command::new(&cpp.program);
    if let Some(folder) = Path::new(name).parent().filter(|folder| folder.is_dir()) {
        command.arg("-iquote").arg(folder);
    }
    command
        .args(&cpp.flags)
        .arg("-")
        .stdin(input)
        .stdout(Stdio::piped());
    let program = cpp.program.display();
    let mut child = command.spawn().map_err(|error| {
        format!("cannot run the preprocessor {program}: {error}; install cpp, or leave out -C")
    })?;
    // The pipe is closed after this, which ends a cpp whose output is too long.
    let output = read_source(child.stdout.take().expect("it was piped"));
    let succeeded = child.wait().is_ok_and(|status| status.success());
    match output {
        Err(error) => Err(format!("cannot read the output of {program}: {error}")),
        Ok(_) if !succeeded => Err(format!(
            "the preprocessor has refused {name}; see its messages above"
        )),
        Ok(output) => Ok(output),
    }
}
