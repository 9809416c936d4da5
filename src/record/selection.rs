//! What to record, as the user says it.

use crate::vars::Depth;

#[derive(Clone, Debug, Default)]
pub struct Selection {
    /// Libraries to trace besides the usual ones.
    pub libraries: Vec<String>,
    pub files: Vec<String>,
    pub functions: Vec<String>,
    /// Probe points to trace in place of the usual statements.
    pub probes: Vec<String>,
    pub vars: Vars,
    pub exact_time: bool,
    /// Not even the usual statements.
    pub nothing: bool,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, clap::ValueEnum)]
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
    /// Whether it leaves out parts of the modules that it takes.
    pub(super) fn is_narrow(&self) -> bool {
        !(self.files.is_empty() && self.functions.is_empty() && self.probes.is_empty())
    }

    /// The flags that pick sites, each followed by its value. `with_words` is the inverse.
    pub fn words(&self) -> Vec<String> {
        let flags = [
            ("--lib", &self.libraries),
            ("--file", &self.files),
            ("--function", &self.functions),
            ("--probe", &self.probes),
        ];
        let pairs = flags
            .into_iter()
            .flat_map(|(flag, values)| values.iter().map(move |value| [flag, value]));
        pairs.flatten().map(String::from).collect()
    }

    /// The same values and times, at the sites that a trace's `Recording::selection` names.
    pub fn with_words(&self, words: &[String]) -> Selection {
        let values = |flag| {
            words
                .as_chunks()
                .0
                .iter()
                .filter(|[name, _]| name == flag)
                .map(|[_, value]| value.clone())
                .collect()
        };
        let (libraries, files) = (values("--lib"), values("--file"));
        Selection {
            libraries,
            files,
            functions: values("--function"),
            probes: values("--probe"),
            ..*self
        }
    }
}
