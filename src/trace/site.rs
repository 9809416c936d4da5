//! What a trace says about its sites, and about the recording as a whole.

use super::frames::SiteShape;
use super::raw::SiteId;
use crate::base::LinkAddr;
use crate::vars::{Depth, ScriptLanguage, Variable};
use serde::{Deserialize, Serialize};
use std::sync::Arc;

/// One probed address. A hit there gives one event for each of its probes that fires.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Site {
    pub module: Arc<str>,
    #[serde(default, skip_serializing_if = "is_default")]
    pub build_id: Option<Arc<str>>,
    pub addr: LinkAddr,
    /// The entry of the machine function that holds it, which tells frames at one address apart.
    pub body: LinkAddr,
    /// A hit here always opens a new frame.
    #[serde(default, skip_serializing_if = "is_default")]
    pub entry: bool,
    /// The frame ends here, whether or not a probe says so.
    #[serde(default, skip_serializing_if = "is_default")]
    pub exit: bool,
    /// A hit here is what the `quiet_after` of the frame's next hit is checked against.
    pub watched: bool,
    /// Position in reverse postorder within the function.
    #[serde(default, skip_serializing_if = "is_default")]
    pub order: u32,
    /// The heads of the loops around it, outermost first.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub loops: Vec<LinkAddr>,
    /// In firing order. A site that is only watched for a guard has none.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub probes: Vec<Probe>,
    /// The key of each slot that a hit here captures.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub slots: Vec<u64>,
    /// Which of those holds the entry values of the frame.
    #[serde(default, skip_serializing_if = "is_default")]
    pub entry_slot: Option<usize>,
}

impl Site {
    pub fn shape(&self) -> SiteShape {
        SiteShape {
            body: self.body,
            entry: self.entry,
            watched: self.watched,
            returns: self.exit,
        }
    }
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Probe {
    pub kind: ProbeKind,
    /// Set for a script's own line, whose site's `module` is the script's file.
    #[serde(default, skip_serializing_if = "is_default")]
    pub language: Option<ScriptLanguage>,
    /// The innermost function.
    pub function: Arc<str>,
    #[serde(default, skip_serializing_if = "is_default")]
    pub linkage_name: Option<Arc<str>>,
    pub function_line: u32,
    /// The functions that it is inlined into, innermost first, each with the line of the call.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub inlined_into: Vec<(Arc<str>, u32)>,
    pub file: Arc<str>,
    pub line: u32,
    #[serde(default, skip_serializing_if = "is_default")]
    pub column: u32,
    #[serde(default, skip_serializing_if = "is_default")]
    pub discriminator: u32,
    /// The source line, if it was at hand.
    #[serde(default, skip_serializing_if = "is_default")]
    pub text: Option<Arc<str>>,
    /// The probe stays quiet if the last watched site in the same frame was one of these.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub quiet_after: Vec<SiteId>,
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub variables: Vec<Variable>,
    /// The globals that its line uses. A script's are among its `variables`.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub globals: Vec<Variable>,
}

impl Probe {
    pub fn variables_and_globals(&self) -> impl Iterator<Item = &Variable> + Clone {
        self.variables.iter().chain(&self.globals)
    }

    /// Its function, and those that it is inlined into.
    pub fn functions(&self) -> Vec<&str> {
        let mut functions = vec![&*self.function];
        for (caller, _) in &self.inlined_into {
            functions.push(caller);
        }
        // gcc splits a function in two, and then inlines one part into the other.
        functions.dedup();
        functions
    }

    /// Whether an error is raised in a script's line, or comes through it. Scripts have no other marks.
    pub fn is_raise(&self) -> bool {
        self.language.is_some() && matches!(self.kind, ProbeKind::Mark { .. })
    }

    /// `previous` is `FrameChange::previous` of the hit.
    #[inline]
    pub fn fires_after(&self, previous: Option<SiteId>) -> bool {
        previous.is_none_or(|previous| !self.quiet_after.contains(&previous))
    }
}

/// A field with its default value is left out of the JSON. That saves much, since most fields of
/// most sites have theirs, and a large program defines a hundred thousand sites while it runs.
fn is_default<T: Default + PartialEq>(value: &T) -> bool {
    *value == T::default()
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum ProbeKind {
    Statement,
    Call,
    Return { tail_call: bool },
    Mark { provider: String, name: String },
}

/// How the sites of a run were served.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Service {
    pub engines: Vec<String>,
    /// Sites that fell back to traps, by reason.
    pub fallbacks: std::collections::BTreeMap<String, u64>,
    /// Sites that could not be armed at all, by reason.
    pub skipped: std::collections::BTreeMap<String, u64>,
    /// Whether system calls were watched for inputs.
    pub inputs: bool,
    pub warnings: Vec<String>,
}

/// How a trace was asked for.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Recording {
    /// The release that wrote it.
    pub stepdiff: String,
    /// When it began, in nanoseconds since 1970. Events count their time from about then.
    pub unix_nanos: u64,
    /// What `CLOCK_MONOTONIC` read then.
    #[serde(default)]
    pub monotonic_nanos: u64,
    /// `None` if no values were captured.
    pub vars: Option<Depth>,
    pub exact_time: bool,
    /// The flags that selected its sites, as words of a command line.
    pub selection: Vec<String>,
}
