//! Pairs the variables of two statements, once for each pair of statements.

use crate::base::Pair;
use crate::diff::align::{KeyedProbe, TaskEvent, TaskWalker, intern};
use crate::diff::noise::facts::RunFacts;
use crate::trace::ProbeKind;
use crate::vars::{Role, Value, Variable};
use rustc_hash::FxHashMap;

/// Stands for the slot of a variable that has none. A hit gives no words for it.
const NO_SLOT: usize = usize::MAX;

/// Two events that pair, and the walkers that are at them.
pub struct PairedEvents<'a, 't> {
    pub walkers: &'a Pair<TaskWalker<'t>>,
    pub events: Pair<TaskEvent<'t>>,
    pub facts: &'a RunFacts<'t>,
}

impl PairedEvents<'_, '_> {
    /// The sum of both runs' clocks.
    pub fn nanos(&self) -> u64 {
        self.walkers
            .good
            .nanos()
            .saturating_add(self.walkers.bad.nanos())
    }

    pub fn decode(&self, variable: &PairedVariable) -> Pair<Value> {
        Pair::of(|side| {
            variable.sides[side].value(self.facts.types[side], &self.walkers[side].hit())
        })
    }
}

#[derive(Clone, Copy)]
pub struct PairedVariable<'t> {
    /// The same at every statement that has this variable. Ids count up from 0.
    pub id: usize,
    pub sides: Pair<&'t Variable>,
    pub slots: Pair<usize>,
    /// It has no slot on some side. In two builds, a constant may differ too.
    pub always_decode: bool,
}

impl<'t> PairedVariable<'t> {
    pub fn name(&self) -> &'t str {
        &self.sides.good.name
    }
}

pub struct PairedStatements<'t> {
    bad_probe: u32,
    pub variables: Box<[PairedVariable<'t>]>,
    /// The serial of the last frame that ran it.
    pub last_frame: u64,
    /// Before its prologue, a function's memory holds nothing of its own.
    is_prologue: bool,
}

#[derive(PartialEq, Eq, Hash)]
struct VariableIdentity<'t> {
    function: &'t str,
    /// The lines of the calls at which that function is inlined.
    inlined_at: Vec<u32>,
    name: &'t str,
    line: u32,
}

#[derive(Default)]
pub struct StatementPairs<'t> {
    pub all: Vec<PairedStatements<'t>>,
    /// By the ids of their probes, the index of each pair.
    indexes: FxHashMap<Pair<u32>, u32>,
    /// By the good run's probe, the pair that it was last in. This spares most events a hash.
    latest: Vec<u32>,
    variable_ids: FxHashMap<VariableIdentity<'t>, u32>,
    /// By variable, the pairs that have it.
    users: Vec<Vec<u32>>,
}

impl<'t> StatementPairs<'t> {
    /// The index in `all` of this pair, which is added if it is new.
    #[inline]
    pub fn index(&mut self, probes: Pair<&'t KeyedProbe<'t>>) -> usize {
        if let Some(&index) = self.latest.get(probes.good.id as usize)
            && let Some(pair) = self.all.get(index as usize)
            && pair.bad_probe == probes.bad.id
        {
            return index as usize;
        }
        self.look_up(probes)
    }

    #[cold]
    fn look_up(&mut self, probes: Pair<&'t KeyedProbe<'t>>) -> usize {
        let index = intern(&mut self.indexes, probes.map(|probe| probe.id));
        if index as usize == self.all.len() {
            self.add(probes);
        }
        let id = probes.good.id as usize;
        if self.latest.len() <= id {
            self.latest.resize(id + 1, u32::MAX);
        }
        self.latest[id] = index;
        index as usize
    }

    fn add(&mut self, probes: Pair<&'t KeyedProbe<'t>>) {
        let Pair { good, bad } = probes;
        let is_prologue =
            probes.any(|probe| probe.site.entry && probe.kind == ProbeKind::Statement);
        let is_rebuilt = good.site.build_id.is_none() || good.site.build_id != bad.site.build_id;
        let mut unpaired: Vec<&Variable> = bad.variables_and_globals().collect();
        let mut paired = Vec::new();
        for variable in good.variables_and_globals() {
            let Some(partner) = unpaired
                .iter()
                .position(|other| other.name == variable.name)
            else {
                continue;
            };
            let sides = Pair::new(variable, unpaired.remove(partner));
            if is_prologue && sides.any(|it| it.is_in_memory() && it.role != Role::Static) {
                continue;
            }
            let identity = VariableIdentity {
                function: &good.function,
                inlined_at: good.inlined_into.iter().map(|(_, line)| *line).collect(),
                name: &variable.name,
                line: variable.line,
            };
            let id = intern(&mut self.variable_ids, identity) as usize;
            self.users.resize(self.variable_ids.len(), Vec::new());
            self.users[id].push(self.all.len() as u32);
            let is_constant = sides.any(|variable| variable.slot().is_none());
            let is_absent = sides.any(|variable| variable.is_optimised_out());
            if !is_absent && (is_rebuilt || !is_constant) {
                paired.push(PairedVariable {
                    id,
                    sides,
                    slots: sides.map(|variable| variable.slot().unwrap_or(NO_SLOT)),
                    always_decode: is_constant,
                });
            }
        }
        self.all.push(PairedStatements {
            bad_probe: bad.id,
            variables: paired.into(),
            last_frame: 0,
            is_prologue,
        });
    }

    /// Whether the variable has been in scope since the frame with this serial began.
    pub fn was_seen(&self, variable: usize, frame: u64) -> bool {
        self.users[variable].iter().any(|&index| {
            let pair = &self.all[index as usize];
            pair.last_frame >= frame && !pair.is_prologue
        })
    }
}
