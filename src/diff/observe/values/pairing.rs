//! Pairs the variables of two statements, once for each pair of statements.

use crate::diff::align::{BAD, GOOD, Spot, number};
use crate::trace::ProbeKind;
use crate::vars::Variable;
use rustc_hash::FxHashMap;

/// Stands for the slot of a variable that has none.
const NO_SLOT: usize = usize::MAX;

#[derive(Clone, Copy)]
pub struct Paired<'t> {
    /// The same at every statement that has this variable.
    pub id: usize,
    pub variables: [&'t Variable; 2],
    pub slots: [usize; 2],
    /// In two builds, what the compiler has worked out may differ too.
    pub always_decode: bool,
}

pub struct Pairing<'t> {
    bad_spot: u32,
    pub text: Option<&'t str>,
    pub variables: Box<[Paired<'t>]>,
    /// The serial of the last frame that came by.
    pub last_frame: u64,
    /// Before its prologue, a function's memory holds nothing of its own.
    is_prologue: bool,
}

/// A variable's function, the calls that this is inlined at, its name and its line.
type Identity<'t> = (&'t str, Vec<u32>, &'t str, u32);

#[derive(Default)]
pub struct Pairings<'t> {
    pub all: Vec<Pairing<'t>>,
    /// By the good run's spot, the pairing that it last had.
    latest: Vec<u32>,
    by_spots: FxHashMap<[u32; 2], u32>,
    ids: FxHashMap<Identity<'t>, u32>,
    /// By variable, the pairings that have it.
    users: Vec<Vec<u32>>,
}

impl<'t> Pairings<'t> {
    #[inline]
    pub fn index(&mut self, spots: [&'t Spot<'t>; 2]) -> usize {
        let latest = self
            .latest
            .get(spots[GOOD].id as usize)
            .map(|&index| index as usize);
        match latest.filter(|&index| {
            self.all
                .get(index)
                .is_some_and(|pairing| pairing.bad_spot == spots[BAD].id)
        }) {
            Some(index) => index,
            None => self.look_up(spots),
        }
    }

    #[cold]
    fn look_up(&mut self, spots: [&'t Spot<'t>; 2]) -> usize {
        let index = number(&mut self.by_spots, spots.map(|spot| spot.id));
        if index as usize == self.all.len() {
            self.add(spots);
        }
        let id = spots[GOOD].id as usize;
        self.latest.resize(self.latest.len().max(id + 1), u32::MAX);
        self.latest[id] = index;
        index as usize
    }

    fn add(&mut self, [good, bad]: [&'t Spot<'t>; 2]) {
        let is_prologue = [good, bad]
            .iter()
            .any(|spot| spot.site.entry && spot.probe.kind == ProbeKind::Statement);
        let is_rebuilt = good.site.build_id.is_none() || good.site.build_id != bad.site.build_id;
        let mut unpaired: Vec<&Variable> = bad.probe.variables.iter().collect();
        let mut paired = Vec::new();
        for variable in &good.probe.variables {
            let Some(at) = unpaired
                .iter()
                .position(|other| other.name == variable.name)
            else {
                continue;
            };
            let variables = [variable, unpaired.remove(at)];
            if is_prologue && variables.iter().any(|variable| variable.is_in_memory()) {
                continue;
            }
            let calls = good
                .probe
                .inlined_into
                .iter()
                .map(|(_, line)| *line)
                .collect();
            let id = number(
                &mut self.ids,
                (&*good.probe.function, calls, &*variable.name, variable.line),
            ) as usize;
            self.users.resize(self.ids.len(), Vec::new());
            self.users[id].push(self.all.len() as u32);
            let slots = variables.map(|variable| variable.slot().unwrap_or(NO_SLOT));
            let is_constant = slots.contains(&NO_SLOT);
            let is_absent = variables.iter().any(|variable| variable.is_optimised_out());
            if !is_absent && (is_rebuilt || !is_constant) {
                paired.push(Paired {
                    id,
                    variables,
                    slots,
                    always_decode: is_constant,
                });
            }
        }
        self.all.push(Pairing {
            bad_spot: bad.id,
            text: good.probe.text.as_deref(),
            variables: paired.into(),
            last_frame: 0,
            is_prologue,
        });
    }

    /// Whether the variable has been in scope since the frame with this serial began.
    pub fn was_seen(&self, variable: usize, frame: u64) -> bool {
        let mut users = self.users[variable]
            .iter()
            .map(|&index| &self.all[index as usize]);
        users.any(|pairing| pairing.last_frame >= frame && !pairing.is_prologue)
    }
}
