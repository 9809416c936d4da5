//! The result of a comparison. It serialises to the JSON that `diff --json` and `why --json` print.

use super::secrets::Secrets;
use crate::base::{Pair, Side, escaped};
use crate::trace::context::{ContextDifference, ContextItem};
use crate::trace::note::UncaughtError;
use crate::trace::{EventPosition, Probe, Site};
use crate::vars::ScriptLanguage;
use serde::Serialize;
use std::collections::BTreeMap;

/// The version of the JSON. Adding keys does not change it.
pub const FORMAT: u32 = 1;

#[derive(Clone, Debug, Serialize)]
pub struct Report {
    pub format: u32,
    /// There is a finding, or the runs end differently.
    pub diverged: bool,
    pub cause: Option<Cause>,
    /// Likeliest origin first.
    pub findings: Vec<Finding>,
    /// Indexes into `findings`, from the origin to the symptom.
    pub chain: Vec<usize>,
    pub crash: Option<Crash>,
    /// Only `why --flaky` looks for one.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub lost_update: Option<LostUpdate>,
    /// Calls that failed in one run, and files that it opened, where the other made no such call.
    pub one_sided: Vec<OneSidedCall>,
    /// Those that the program is known to have read come first.
    pub context: Vec<ContextEntry>,
    /// How many differences each rule set aside.
    pub set_aside: BTreeMap<Noise, u64>,
    /// One example for each place and rule, if `Options::show_noise` asked for them.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub noise: Vec<SetAside>,
    pub good: RunSummary,
    pub bad: RunSummary,
    /// What limits the comparison: gaps, a trace cut short, an approximate alignment.
    pub caveats: Vec<String>,
    /// What to try, when the traced code does not explain the difference.
    pub look_next: Vec<String>,
    /// Of two builds: the lines that were edited and have run.
    #[serde(skip)]
    pub edited_lines: Vec<String>,
    /// `Options::bound` stopped the comparison.
    #[serde(skip)]
    pub is_unfinished: bool,
    /// Those that have been hidden in it.
    #[serde(skip)]
    pub secrets: Secrets,
}

impl Default for Report {
    fn default() -> Report {
        Report {
            format: FORMAT,
            diverged: false,
            cause: None,
            findings: Vec::new(),
            chain: Vec::new(),
            crash: None,
            lost_update: None,
            one_sided: Vec::new(),
            context: Vec::new(),
            set_aside: BTreeMap::new(),
            noise: Vec::new(),
            good: RunSummary::default(),
            bad: RunSummary::default(),
            caveats: Vec::new(),
            look_next: Vec::new(),
            edited_lines: Vec::new(),
            is_unfinished: false,
            secrets: Secrets::default(),
        }
    }
}

impl Report {
    /// Puts findings in at this rank, and keeps what refers to the later ones right.
    pub fn insert_findings(&mut self, at: usize, added: Vec<Finding>) {
        let links = self.findings.iter_mut().flat_map(|it| &mut it.follows);
        let indexes = links.flat_map(|link| &mut link.finding);
        for index in indexes.chain(&mut self.chain).filter(|it| **it >= at) {
            *index += added.len();
        }
        self.findings.splice(at..at, added);
    }

    /// The indexes of all findings: those of the chain in its order, and then the others by rank.
    pub fn chain_first(&self) -> Vec<usize> {
        let others = (0..self.findings.len()).filter(|index| !self.chain.contains(index));
        self.chain.iter().copied().chain(others).collect()
    }

    /// Hides these secrets in all the values that it has.
    pub fn hide(&mut self, secrets: Secrets) {
        let findings = self.findings.iter_mut().filter(|it| !it.is_edit);
        let of_findings = findings.flat_map(|it| {
            [&mut it.good, &mut it.bad]
                .into_iter()
                .chain(&mut it.detail)
        });
        let of_noise = self
            .noise
            .iter_mut()
            .flat_map(|it| [&mut it.good, &mut it.bad]);
        let of_crash = self.crash.iter_mut().flat_map(|it| it.vars.values_mut());
        for value in of_findings.chain(of_noise).chain(of_crash) {
            secrets.conceal(value);
        }
        // An input is named by its path, and a secret may be part of that.
        let mut names: Vec<&mut String> = Vec::new();
        for finding in &mut self.findings {
            names.extend(&mut finding.variable);
            names.extend(finding.follows.as_mut().map(|link| &mut link.reason));
        }
        names.extend(self.noise.iter_mut().flat_map(|it| &mut it.variable));
        for name in names {
            *name = String::from_utf8_lossy(&secrets.hide(name.as_bytes())).into_owned();
        }
        self.secrets = secrets;
    }

    /// The errors that ended a script in the bad run alone, each with its line.
    pub fn new_errors(&self) -> Vec<String> {
        let errors = self.bad.errors.iter();
        let new = errors.filter(|error| !self.good.errors.contains(error));
        new.map(ToString::to_string).collect()
    }

    /// How the good run and the bad one ended, if they were seen to end differently.
    pub fn differing_endings(&self) -> Option<(&str, &str)> {
        self.good
            .ending
            .as_deref()
            .zip(self.bad.ending.as_deref())
            .filter(|(good, bad)| good != bad)
    }
}

#[derive(Clone, Debug, Default, Serialize)]
pub struct RunSummary {
    pub events: u64,
    /// `exit status 2`, `killed by SIGSEGV`; absent if the process was not seen to end.
    pub ending: Option<String>,
    /// The errors that ended its scripts, the earliest first.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub errors: Vec<UncaughtError>,
}

/// The thread of the bad run that faulted.
#[derive(Clone, Debug, Default, Serialize)]
pub struct Crash {
    /// Its name, such as `SIGSEGV`.
    pub signal: String,
    /// The address that the thread could not use.
    pub address: Option<String>,
    /// The function of the faulting instruction, where that is not `function`.
    pub inside: Option<String>,
    /// These are of the innermost traced statement, and absent if there is none.
    pub function: Option<String>,
    pub file: Option<String>,
    pub line: Option<u32>,
    pub source: Option<String>,
    pub task: String,
    /// Innermost function first.
    pub stack: Vec<String>,
    /// The variables as that statement began.
    /// The globals that its line uses are among them.
    pub vars: BTreeMap<String, String>,
    /// The number of that statement's event.
    pub event: Option<u64>,
    #[serde(skip)]
    pub position: Option<EventPosition>,
}

/// Two threads have updated one variable from the same value, so that one update has replaced the other.
#[derive(Clone, Debug, Serialize)]
pub struct LostUpdate {
    pub variable: String,
    /// In how many of the failing runs it was seen. No passing run has it.
    pub failing_runs: usize,
    /// The statements of the two threads, in the order in which they began.
    pub steps: Vec<InterleavedStep>,
}

#[derive(Clone, Debug, Serialize)]
pub struct InterleavedStep {
    pub task: String,
    pub tid: i32,
    #[serde(flatten)]
    pub location: SourceLocation,
    /// What it does to the variable, such as `reads 5`.
    pub action: String,
    /// Its number in the bad run.
    pub event: u64,
}

impl Crash {
    /// Takes the place and the stack of a finding that knows them better.
    pub fn move_to(&mut self, finding: &Finding) {
        let Some(place) = &finding.location else {
            return;
        };
        if self.line != Some(place.line) {
            self.vars.clear();
            (self.event, self.position) = (None, None);
        }
        self.function = Some(place.function.clone());
        self.inside.take_if(|name| finding.stack.contains(name));
        self.file = Some(place.file.clone());
        self.line = Some(place.line);
        self.source.clone_from(&place.source);
        self.stack.clone_from(&finding.stack);
    }
}

#[derive(Clone, Debug, Serialize)]
pub struct OneSidedCall {
    /// `good` or `bad`.
    pub run: &'static str,
    /// Such as `open("conf")`.
    pub call: String,
    /// Such as `ENOENT` or `ok`.
    pub result: String,
    #[serde(flatten)]
    pub location: Option<SourceLocation>,
}

#[derive(Clone, Debug, PartialEq, Serialize)]
pub struct Cause {
    #[serde(flatten)]
    pub item: ContextItem,
    /// Only re-runs confirm a cause.
    pub confirmed: bool,
    /// Further differences that are needed together with it.
    pub with: Vec<ContextItem>,
    /// The smallest part that was proved, with both of its values, and its reason if that is known.
    /// It has a line for each of the items. Only `why` gives this and the next two.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub detail: Option<String>,
    /// The program on which it acts.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub process: Option<String>,
    /// What to change.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub advice: Option<String>,
    /// Words for it that say more than its items do.
    #[serde(skip)]
    pub headline: Option<String>,
}

impl Cause {
    pub fn suspected(item: ContextItem) -> Cause {
        Cause {
            item,
            confirmed: false,
            with: Vec::new(),
            detail: None,
            process: None,
            advice: None,
            headline: None,
        }
    }

    /// Its own item, and then those that are needed with it.
    pub fn items(&self) -> impl Iterator<Item = &ContextItem> {
        std::iter::once(&self.item).chain(&self.with)
    }

    /// Completes "the cause is …".
    pub fn phrase(&self) -> String {
        if let Some(headline) = &self.headline {
            return headline.clone();
        }
        let phrases: Vec<String> = self.items().map(ContextItem::phrase).collect();
        phrases.join(", together with ")
    }
}

/// A difference in context, as a report shows it.
#[derive(Clone, Debug, Serialize)]
pub struct ContextEntry {
    #[serde(flatten)]
    pub item: ContextItem,
    /// Escaped for a terminal. `None` on a side that lacks the thing.
    pub good: Option<String>,
    pub bad: Option<String>,
    /// The program asked for it, or its value turned up in a variable.
    pub read: bool,
    /// The number that a program would make of each value, to know it again in a variable.
    #[serde(skip)]
    pub numbers: Pair<Option<i128>>,
}

impl ContextEntry {
    pub fn new(difference: &ContextDifference, read: bool) -> ContextEntry {
        let Pair { good, bad } = difference.shown();
        ContextEntry {
            item: difference.item(),
            good,
            bad,
            read,
            numbers: Pair::of(|side| difference.number(side)),
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum FindingKind {
    Value,
    Flow,
    Input,
}

/// A finding's part in the story from cause to failure.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum FindingRole {
    Origin,
    TurningPoint,
    Symptom,
}

impl FindingRole {
    pub fn label(self) -> &'static str {
        match self {
            FindingRole::Origin => "origin",
            FindingRole::TurningPoint => "turning point",
            FindingRole::Symptom => "symptom",
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Certainty {
    /// From nearness alone.
    Inferred,
    /// The traces show it.
    Observed,
    /// Re-runs proved it.
    Confirmed,
}

impl Certainty {
    pub fn label(self) -> &'static str {
        match self {
            Certainty::Inferred => "inferred",
            Certainty::Observed => "observed",
            Certainty::Confirmed => "confirmed by re-runs",
        }
    }
}

/// Why a finding is taken to follow from an earlier one, or from the cause.
#[derive(Clone, Debug, Serialize)]
pub struct FindingLink {
    /// An index into `Report::findings`; absent for a difference in context.
    pub finding: Option<usize>,
    pub certainty: Certainty,
    pub reason: String,
}

/// A statement.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash, Serialize)]
pub struct SourceLocation {
    pub module: String,
    pub function: String,
    pub file: String,
    pub line: u32,
    pub source: Option<String>,
    /// Set for a script's own line.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub language: Option<ScriptLanguage>,
}

impl SourceLocation {
    pub fn of(site: &Site, probe: &Probe) -> SourceLocation {
        let shown = |text: &str| escaped(&text.trim().replace('\t', " "));
        SourceLocation {
            module: escaped(&site.module),
            function: escaped(&probe.function),
            file: escaped(&probe.file),
            line: probe.line,
            source: probe.text.as_deref().map(shown),
            language: probe.language,
        }
    }
}

/// Where a finding was first seen, in the numbers that `walk` gives to its rows.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct RowPosition {
    pub pair: usize,
    pub row: u64,
}

#[derive(Clone, Debug, Serialize)]
pub struct Finding {
    pub kind: FindingKind,
    /// Absent for an input that no traced statement asked for, and for a task that ran no traced
    /// code.
    #[serde(flatten)]
    pub location: Option<SourceLocation>,
    /// The line in the bad run's build, where that is another.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub bad_line: Option<u32>,
    /// The variable, such as `con->flags`, or the request, such as `getenv("TZ")`. A flow finding
    /// has none.
    pub variable: Option<String>,
    /// The two values or results, or what each run did next.
    pub good: String,
    pub bad: String,
    /// The differing bits, the first differing byte and the like.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub detail: Option<String>,
    /// Innermost function first.
    pub stack: Vec<String>,
    /// The thread or process, named by its ancestry.
    pub task: String,
    /// How often the same difference arose here.
    pub count: u64,
    pub roles: Vec<FindingRole>,
    pub follows: Option<FindingLink>,
    /// Its line differs between two builds, and `good` and `bad` are the two texts.
    #[serde(rename = "edit", skip_serializing_if = "std::ops::Not::not")]
    pub is_edit: bool,
    /// With its branch or value forced to the good run's, the bad run came good.
    #[serde(rename = "confirmed", skip_serializing_if = "std::ops::Not::not")]
    pub is_confirmed: bool,
    /// `None` for one that only the steps have shown.
    #[serde(skip)]
    pub position: Option<RowPosition>,
    /// The numbers of its statement's events, where it is known which of them it is about.
    pub event: Option<u64>,
    pub bad_event: Option<u64>,
    /// The same events in their tasks.
    #[serde(skip)]
    pub events: Pair<Option<EventPosition>>,
}

impl Finding {
    /// One that has yet to be given its values.
    pub fn new(kind: FindingKind, location: Option<SourceLocation>) -> Finding {
        Finding {
            kind,
            location,
            bad_line: None,
            variable: None,
            good: String::new(),
            bad: String::new(),
            detail: None,
            stack: Vec::new(),
            task: String::new(),
            count: 1,
            roles: Vec::new(),
            follows: None,
            is_edit: false,
            is_confirmed: false,
            position: None,
            event: None,
            bad_event: None,
            events: Pair::default(),
        }
    }

    /// The line of its statement in one run's build.
    pub fn line_in(&self, side: Side) -> Option<u32> {
        let line = self.location.as_ref()?.line;
        Some(self.bad_line.filter(|_| side == Side::Bad).unwrap_or(line))
    }
}

/// The rule that set a difference aside.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Noise {
    Pointer,
    Pid,
    Clock,
    Random,
    Unset,
    FreshHeap,
    StaleBuffer,
    FileIdentity,
    Environment,
    Scheduling,
    Unstable,
    Unknown,
}

impl Noise {
    /// Completes "set aside: 12 …".
    pub fn label(self) -> &'static str {
        match self {
            Noise::Pointer => "addresses",
            Noise::Pid => "process and thread ids",
            Noise::Clock => "clock readings",
            Noise::Random => "random values",
            Noise::Unset => "not yet set",
            Noise::FreshHeap => "in fresh or freed heap",
            Noise::StaleBuffer => "in stale buffers",
            Noise::FileIdentity => "inodes and file times",
            Noise::Environment => "from walking the environment",
            Noise::Scheduling => "from thread scheduling",
            Noise::Unstable => "unstable between like runs",
            Noise::Unknown => "not visible in one run",
        }
    }
}

#[derive(Clone, Debug, Serialize)]
pub struct SetAside {
    pub rule: Noise,
    #[serde(flatten)]
    pub location: Option<SourceLocation>,
    pub variable: Option<String>,
    pub good: String,
    pub bad: String,
}
