//! What to record, as the user says it.

use crate::trace::Recording;
use crate::vars::Depth;
use serde::{Deserialize, Serialize};

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Selection {
    /// Libraries to trace besides the usual ones.
    pub libraries: Vec<String>,
    pub files: Vec<String>,
    pub functions: Vec<String>,
    /// Functions and source files to leave out.
    pub excluded: Vec<String>,
    /// Probe points to trace in place of the usual statements.
    pub probes: Vec<String>,
    pub vars: Vars,
    pub exact_time: bool,
    /// Leave out the statements that are traced when no flag says otherwise.
    pub without_usual: bool,
    pub lines: WhoseLines,
    /// Under `WhoseLines::Auto`, an interpreter's debug info is no reason to trace its own code.
    pub prefers_scripts: bool,
    /// Trace this much of every script, whatever the patterns say. Those are then for native code alone.
    pub scripts: Option<ScriptReach>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize, clap::ValueEnum)]
pub enum WhoseLines {
    /// The script's; but for `record`, the interpreter's if that has debug info
    #[default]
    Auto,
    /// The lines of the Python, bash, Perl or Lua script
    Script,
    /// The interpreter's own C code
    Native,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum ScriptReach {
    /// The user's files, and the packages behind an installed script.
    Program,
    /// Also all installed packages and the standard library.
    Libraries,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize, clap::ValueEnum)]
pub enum Vars {
    /// No values
    None,
    /// Each variable, and one level of what it points at, as $$vars$
    #[default]
    Flat,
    /// Nested structures too, as $$vars$$
    Deep,
}

impl Vars {
    pub fn depth(self) -> Option<Depth> {
        match self {
            Vars::None => None,
            Vars::Flat => Some(Depth::Flat),
            Vars::Deep => Some(Depth::Deep),
        }
    }
}

impl Selection {
    /// For a trace of the context and the inputs alone.
    pub fn no_sites() -> Selection {
        Selection {
            without_usual: true,
            ..Selection::default()
        }
    }

    /// The selection with which a trace was recorded. Flags that we do not know are passed over.
    pub fn of_recording(recording: &Recording) -> Selection {
        let mut selection = Selection {
            exact_time: recording.exact_time,
            ..Selection::default()
        };
        for vars in [Vars::None, Vars::Flat, Vars::Deep] {
            if vars.depth() == recording.vars {
                selection.vars = vars;
            }
        }
        for [flag, value] in recording.selection.as_chunks().0 {
            let patterns = match flag.as_str() {
                "--lines" => {
                    selection.lines = clap::ValueEnum::from_str(value, false).unwrap_or_default();
                    continue;
                }
                "--lib" => &mut selection.libraries,
                "--file" => &mut selection.files,
                "--function" => &mut selection.functions,
                "--exclude" => &mut selection.excluded,
                "--probe" => &mut selection.probes,
                _ => continue,
            };
            patterns.push(value.clone());
        }
        selection
    }

    /// The flags that pick sites, each followed by its value. A trace stores them so.
    pub fn as_flags(&self) -> Vec<String> {
        let flags = [
            ("--lib", &self.libraries),
            ("--file", &self.files),
            ("--function", &self.functions),
            ("--exclude", &self.excluded),
            ("--probe", &self.probes),
        ];
        let mut words = Vec::new();
        for (flag, patterns) in flags {
            for pattern in patterns {
                words.extend([flag.to_owned(), pattern.clone()]);
            }
        }
        match self.lines {
            WhoseLines::Auto => {}
            WhoseLines::Script => words.extend(["--lines", "script"].map(String::from)),
            WhoseLines::Native => words.extend(["--lines", "native"].map(String::from)),
        }
        words
    }

    /// Whether any flag picks sites.
    pub fn names_places(&self) -> bool {
        let lists = [&self.files, &self.functions, &self.probes, &self.libraries];
        lists.iter().any(|list| !list.is_empty())
    }

    /// Whether it leaves out parts of the modules that it takes.
    pub(super) fn is_narrow(&self) -> bool {
        let lists = [&self.files, &self.functions, &self.probes, &self.excluded];
        lists.iter().any(|list| !list.is_empty())
    }
}
