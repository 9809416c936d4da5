//! What lasts from one clause of a D program to the next.
//!
//! What a clause prints is its *record*. That is kept apart until the clause has ended, since a
//! fault throws it away, and a speculation holds it back.

use super::aggregation::{Aggregation, AggregationShape, print_aggregations};
use super::datum::DatumKind;
use super::format::DFormat;
use super::layout::ValueLayout;
use super::memory::OwnMemory;
use super::options::DOptions;
use rustc_hash::FxHashMap;
use std::io::Write;
use std::rc::Rc;

/// The tables that the checker makes. Built-ins are given indices into them.
#[derive(Default)]
pub struct DProgram {
    pub options: DOptions,
    /// One for each handler.
    pub clauses: Vec<ClauseInfo>,
    pub formats: Vec<DFormat>,
    pub datums: Vec<DatumKind>,
    pub layouts: Vec<Rc<ValueLayout>>,
    pub aggregations: Vec<AggregationShape>,
    pub memory: OwnMemory,
}

pub struct ClauseInfo {
    /// Its position in the program, counted from 0.
    pub number: usize,
    pub naming: ProbeNaming,
}

/// The four parts of a probe's name, and its id. What is `None` differs from event to event.
#[derive(Clone)]
pub struct ProbeNaming {
    pub id: Option<u32>,
    pub provider: Option<String>,
    pub module: Option<String>,
    pub function: Option<String>,
    pub name: Option<String>,
}

impl ProbeNaming {
    /// The ids of each kind of probe start at these. `BEGIN`, `END` and `ERROR` have 1 to 3.
    pub const FIRST_PROC_ID: u32 = 10;
    pub const FIRST_SYSCALL_ID: u32 = 100;
    pub const FIRST_TRACEPOINT_ID: u32 = 3000;
    pub const FIRST_TIMER_ID: u32 = 20_000;
    pub const FIRST_PROCESS_ID: u32 = 100_000;

    pub fn syscall_id(number: u32, returns: bool) -> u32 {
        ProbeNaming::FIRST_SYSCALL_ID + 2 * number + u32::from(returns)
    }
}

/// Why a clause was left. The numbers are DTrace's `DTRACEFLT_` constants.
#[derive(Clone, Copy, Default)]
pub enum DFault {
    #[default]
    Unknown = 0,
    BadAddress = 1,
    IllegalOperation = 3,
    DivisionByZero = 4,
    NoScratch = 5,
    BadIndex = 11,
}

#[derive(Default)]
pub struct DState {
    pub program: Rc<DProgram>,
    pub options: DOptions,
    pub memory: OwnMemory,
    pub aggregations: Vec<Aggregation>,
    /// The index of the running clause in `DProgram::clauses`.
    pub clause: usize,
    pub record: Vec<u8>,
    /// The speculation that the record goes to.
    pub speculating: Option<usize>,
    /// By id less 1. One that is free is `None`.
    pub speculations: Vec<Option<Vec<u8>>>,
    /// How often `speculation()` has found none free.
    pub failed_speculations: u64,
    /// What `strtok` has not yet given out.
    pub tokens: Option<Vec<u8>>,
    /// The running clause's fault, and the address or other value that caused it.
    pub fault: (DFault, u64),
    pub exit_status: Option<u8>,
    /// For `flowindent`, by thread. One that is not indented has no entry.
    pub indents: FxHashMap<i32, usize>,
    /// The ids of the probes in processes, by name. They are given out as the probes first fire.
    pub process_probe_ids: FxHashMap<String, u32>,
    has_heading: bool,
}

impl DState {
    pub fn new(program: Rc<DProgram>) -> DState {
        DState {
            options: program.options.clone(),
            memory: program.memory.clone(),
            aggregations: program
                .aggregations
                .iter()
                .cloned()
                .map(Aggregation::new)
                .collect(),
            program,
            ..DState::default()
        }
    }

    #[inline]
    pub fn start_clause(&mut self, clause: usize) {
        self.clause = clause;
        self.record.clear();
        self.speculating = None;
        self.tokens = None;
        self.fault = Default::default();
        self.memory.start_clause();
    }

    /// Notes a fault, and gives the error that leaves the clause.
    pub fn fail<T>(
        &mut self,
        fault: DFault,
        value: u64,
        message: impl Into<String>,
    ) -> Result<T, String> {
        self.fault = (fault, value);
        Err(message.into())
    }

    /// Prints the names of the columns, if this is the first record.
    pub fn write_heading(&mut self, out: &mut Vec<u8>) {
        if std::mem::replace(&mut self.has_heading, true) {
            return;
        }
        let DOptions {
            flow_indent,
            quiet,
            omits_ids,
            ..
        } = self.options;
        // Writing to a vector cannot fail.
        let _ = match (flow_indent, omits_ids) {
            (true, true) => writeln!(out, "{:41}", "FUNCTION"),
            (true, false) => writeln!(out, "CPU {:41}", "FUNCTION"),
            _ if quiet => Ok(()),
            (false, true) => writeln!(out, "{:>32}", "FUNCTION:NAME"),
            (false, false) => writeln!(out, "CPU     ID {:>32}", "FUNCTION:NAME"),
        };
    }

    /// At the end: prints a newline, and then the aggregations that the program has not printed.
    pub fn write_remaining_aggregations(&self, out: &mut Vec<u8>) {
        out.push(b'\n');
        for aggregation in self.aggregations.iter().filter(|it| !it.was_printed) {
            print_aggregations(&[aggregation], None, &self.options, out);
        }
    }
}
