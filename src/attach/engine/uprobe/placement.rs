//! Where the trap for each site goes.
//!
//! A site's trap may stand anywhere that is reached exactly when the site is, with all that its
//! plan reads unchanged. So it slides forwards along straight code, to an instruction that the
//! kernel emulates or to the next site's trap, which then serves both. It passes nothing that could
//! fault, since the last line before a crash is the one that matters most.
//!
//! A site on an instruction that cannot take a uprobe at all may pass one that could fault, and may
//! also go back by one instruction. If that fails, as at an atomic change of a global, it does without
//! the globals. Traps never overtake each other.

use super::live_code::{InstructionState, LiveCode, RunningCode};
use super::scratch::MAX_HITS_BYTES;
use super::trap::{PlannedSite, TrapAction, UprobeTrap};
use super::trial;
use crate::arch::footprint::{AccessBase, Footprint, FootprintFinder, InstructionSurvey};
use crate::arch::uprobe_hazards::{UprobeFitness, uprobe_fitness};
use crate::arch::{LONGEST_INSTRUCTION, Reg, sweep};
use crate::attach::target::rseq::{IN_SEQUENCE, Sequences};
use crate::base::LinkAddr;
use crate::dwarf::Module;
use crate::probe::Armed;
use crate::vars::plan::{Address, Op, Operand, Plan};
use rustc_hash::FxHashMap;
use std::collections::BTreeMap;
use std::rc::Rc;
use std::sync::Arc;

/// The most instructions that are tried for one site. It bounds the time that placing takes.
const MAX_SLIDE: usize = 16;

pub struct Placement {
    /// In rising order.
    pub traps: Vec<UprobeTrap>,
    /// The sites that have no trap, and why.
    pub skipped: Vec<(Armed, &'static str)>,
}

/// `running` is the process for which the traps are placed, if it may have changed its code.
pub fn place(
    module: &Module,
    mut actions: Vec<TrapAction>,
    running: Option<RunningCode>,
) -> Placement {
    let mut placer = Placer {
        module,
        live_code: LiveCode::new(module, running),
        sequences: Sequences::of(module),
        traps: BTreeMap::new(),
        functions: FxHashMap::default(),
        footprints: FootprintFinder::default(),
    };
    let mut skipped = Vec::new();
    // From the last to the first, so that a trap knows those that it may join or must not pass.
    actions.sort_by_key(TrapAction::addr);
    for mut action in actions.into_iter().rev() {
        let mut found = placer.address_for(&action);
        if found.is_err()
            && let TrapAction::Capture(site) = &mut action
            && let Some(plan) = without_globals(&site.plan)
        {
            site.plan = Arc::new(plan);
            found = placer.address_for(&action);
        }
        match found {
            Ok(addr) => {
                let trap = placer.traps.entry(addr).or_default();
                trap.max_bytes += action.max_bytes();
                trap.actions.insert(0, action);
            }
            Err(reason) => {
                if let Some(site) = action.site() {
                    skipped.push((site, reason));
                }
            }
        }
    }
    let traps = placer.traps.into_iter().map(|(addr, trap)| UprobeTrap {
        addr,
        actions: trap.actions,
    });
    Placement {
        traps: traps.collect(),
        skipped,
    }
}

/// The plan with no data in the slots of variables at fixed addresses, which then show as not captured.
/// `None` if it has none of those.
fn without_globals(plan: &Plan) -> Option<Plan> {
    let mut reduced = plan.clone();
    for slot in &mut reduced.slots {
        if let Some(Op::EmitBytes { from, .. }) = slot.ops.first()
            && matches!(from.base, Operand::Module(_))
        {
            slot.ops = vec![Op::EmitValue(Operand::Const(0))];
        }
    }
    (reduced != *plan).then_some(reduced)
}

struct Placer<'m> {
    module: &'m Module,
    live_code: LiveCode<'m>,
    sequences: Sequences,
    /// Those of the sites at higher addresses.
    traps: BTreeMap<LinkAddr, GrowingTrap>,
    /// By entry.
    functions: FxHashMap<LinkAddr, Rc<InstructionSurvey>>,
    footprints: FootprintFinder,
}

#[derive(Default)]
struct GrowingTrap {
    actions: Vec<TrapAction>,
    /// The most that they can emit together.
    max_bytes: usize,
}

#[derive(Clone, Copy, PartialEq)]
enum TrapCost {
    Emulated,
    Stepped,
}

/// Why a trap looks for another instruction.
#[derive(Clone, Copy, PartialEq)]
enum Motive {
    /// Its own would do, and another may be faster.
    Speed,
    /// Its own cannot take it.
    Necessity,
}

impl Placer<'_> {
    /// Where the action's trap goes, or why it can have none.
    fn address_for(&mut self, action: &TrapAction) -> Result<LinkAddr, &'static str> {
        let own = self.cost_at(action.addr(), action).map(|_| action.addr());
        let TrapAction::Capture(site) = action else {
            return own;
        };
        // The kernel allows one semaphore for each address, so such traps stay apart.
        if site.armed.semaphore.is_some() {
            return own;
        }
        let inputs = PlanInputs::of(site);
        match own {
            Ok(addr) => Ok(self.slide(action, &inputs, Motive::Speed).unwrap_or(addr)),
            Err(reason) => self
                .slide(action, &inputs, Motive::Necessity)
                .or_else(|| self.step_back(action, &inputs))
                .ok_or(reason),
        }
    }

    /// What a trap for the action would cost at `addr`, or why there can be none.
    fn cost_at(&mut self, addr: LinkAddr, action: &TrapAction) -> Result<TrapCost, &'static str> {
        let fitness =
            uprobe_fitness(self.module, addr).ok_or("the site is outside the file's code")?;
        if let UprobeFitness::Unfit(reason) = fitness {
            return Err(reason);
        }
        if self.sequences.forbid_trap_at(self.module, addr) {
            return Err(IN_SEQUENCE);
        }
        match self.state_at(addr) {
            InstructionState::AsInFile => {}
            InstructionState::UnderBreakpoint => {
                return Err("a uprobe would take over another tracer's breakpoint");
            }
            InstructionState::Relocated | InstructionState::Patched => {
                return Err(
                    "a uprobe would run the file's instruction, which the process has changed",
                );
            }
        }
        let cost = match fitness {
            UprobeFitness::Emulated => TrapCost::Emulated,
            UprobeFitness::UnfitInLeaf(reason) if !self.makes_calls(addr) => return Err(reason),
            UprobeFitness::UnfitOnSomeKernels(reason) if !trial::runs_sample_correctly() => {
                return Err(reason);
            }
            _ => TrapCost::Stepped,
        };
        let taken = self.traps.get(&addr).map_or(0, |trap| trap.max_bytes);
        if taken.saturating_add(action.max_bytes()) > MAX_HITS_BYTES as usize {
            return Err("the values at one instruction are too large for a uprobe");
        }
        Ok(cost)
    }

    /// The first address from the action's own onwards that is worth moving to.
    fn slide(
        &mut self,
        action: &TrapAction,
        inputs: &PlanInputs,
        motive: Motive,
    ) -> Option<LinkAddr> {
        let mut addr = action.addr();
        let mut reached = Vec::new();
        for _ in 0..MAX_SLIDE {
            let has_trap = self.traps.contains_key(&addr);
            if let Ok(cost) = self.cost_at(addr, action)
                && (cost == TrapCost::Emulated || has_trap || motive == Motive::Necessity)
            {
                if self.are_only_fallen_into(action.addr(), &reached) {
                    return Some(addr);
                }
                return None;
            }
            if has_trap {
                return None;
            }
            let footprint = self.footprint_at(addr)?;
            if !inputs.survive(&footprint, motive) {
                return None;
            }
            addr = footprint.end;
            reached.push(addr);
        }
        None
    }

    /// The instruction before the action's own, if a trap there would do.
    fn step_back(&mut self, action: &TrapAction, inputs: &PlanInputs) -> Option<LinkAddr> {
        let own = action.addr();
        let function = self.function_at(own)?;
        let index = function.starts.binary_search(&own).ok()?;
        let before = function.starts[index.checked_sub(1)?];
        let footprint = self.footprint_at(before)?;
        if footprint.end == own
            && self.are_only_fallen_into(own, &[own])
            && self.cost_at(before, action).is_ok()
            && inputs.survive(&footprint, Motive::Necessity)
        {
            return Some(before);
        }
        None
    }

    /// Whether control reaches each of these instructions only from the one before it. They lie in
    /// the function around `site`.
    fn are_only_fallen_into(&mut self, site: LinkAddr, instructions: &[LinkAddr]) -> bool {
        if instructions.is_empty() {
            return true;
        }
        let Some(function) = self.function_at(site) else {
            return false;
        };
        !function.has_unknown_targets
            && instructions.iter().all(|addr| {
                !function.targets.contains(addr) && function.starts.binary_search(addr).is_ok()
            })
    }

    fn state_at(&mut self, addr: LinkAddr) -> InstructionState {
        let reach = addr..LinkAddr(addr.0.saturating_add(LONGEST_INSTRUCTION));
        match sweep(self.module, &reach).next() {
            Some(instruction) => self.live_code.state_of(addr..instruction.end()),
            None => InstructionState::AsInFile,
        }
    }

    /// `None` for an instruction that no trap may pass.
    fn footprint_at(&mut self, addr: LinkAddr) -> Option<Footprint> {
        if self.state_at(addr) == InstructionState::Patched {
            return None;
        }
        self.footprints.at(self.module, addr)
    }

    fn makes_calls(&mut self, addr: LinkAddr) -> bool {
        self.function_at(addr)
            .is_some_and(|function| function.makes_calls)
    }

    /// `None` for code that was not compiled, which may follow none of a compiler's rules.
    fn function_at(&mut self, addr: LinkAddr) -> Option<Rc<InstructionSurvey>> {
        let body = self.module.body_at(addr).filter(|body| body.compiled)?;
        let survey = self.functions.entry(body.entry).or_insert_with(|| {
            let mut survey = InstructionSurvey::of(self.module, &body.ranges);
            survey.targets.insert(body.entry);
            match &body.landing_pads {
                Some(pads) => survey.targets.extend(pads.iter().copied()),
                None => survey.has_unknown_targets = true,
            }
            Rc::new(survey)
        });
        Some(survey.clone())
    }
}

/// What a site's record depends on.
struct PlanInputs {
    /// A bit for each, by its DWARF number.
    registers: u64,
    memory: MemoryReach,
    /// The register from which the frame's address is computed.
    frame_register: Reg,
}

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum MemoryReach {
    Nothing,
    OwnFrame,
    Anything,
}

impl PlanInputs {
    fn of(site: &PlannedSite) -> PlanInputs {
        let mut inputs = PlanInputs {
            registers: 1 << site.frame.reg.0,
            memory: match site.frame.after_load {
                Some(_) => MemoryReach::OwnFrame,
                None => MemoryReach::Nothing,
            },
            frame_register: site.frame.reg,
        };
        for op in site.plan.slots.iter().flat_map(|slot| &slot.ops) {
            match *op {
                Op::Set { value, .. } | Op::EmitValue(value) => inputs.add_operand(value),
                Op::Compute { left, right, .. } | Op::JumpIf { left, right, .. } => {
                    inputs.add_operand(left);
                    inputs.add_operand(right);
                }
                Op::Load { from, .. } | Op::EmitString { from, .. } => inputs.add_read(from),
                Op::EmitBytes { from, len, .. } | Op::EmitDigest { from, len } => {
                    inputs.add_read(from);
                    inputs.add_operand(len);
                }
                Op::ThreadPointer { .. }
                | Op::Jump { .. }
                | Op::Repeat { .. }
                | Op::EndRepeat
                | Op::EmitVector(_) => {}
            }
        }
        inputs
    }

    fn add_operand(&mut self, operand: Operand) {
        if let Operand::Reg(reg) = operand {
            self.registers |= 1 << reg.0;
        }
    }

    fn add_read(&mut self, address: Address) {
        self.add_operand(address.base);
        let reach = match address.base {
            Operand::Reg(reg) if self.points_into_frame(reg) => MemoryReach::OwnFrame,
            _ => MemoryReach::Anything,
        };
        self.memory = self.memory.max(reach);
    }

    fn points_into_frame(&self, reg: Reg) -> bool {
        reg == Reg::STACK_POINTER || reg == self.frame_register
    }

    /// Whether a trap may pass the instruction: the record is the same before it and after it, and
    /// unless the trap has no choice, it cannot fault.
    fn survive(&self, footprint: &Footprint, motive: Motive) -> bool {
        if footprint.written_registers & self.registers != 0 {
            return false;
        }
        let mut may_fault = footprint.may_fault;
        for access in &footprint.accesses {
            let may_be_read = match self.memory {
                MemoryReach::Nothing => false,
                MemoryReach::OwnFrame => access.base != AccessBase::Fixed,
                MemoryReach::Anything => true,
            };
            if access.writes && may_be_read {
                return false;
            }
            may_fault |= match access.base {
                AccessBase::Fixed => false,
                AccessBase::Register(reg) => !self.points_into_frame(reg),
                AccessBase::Computed => true,
            };
        }
        !may_fault || motive == Motive::Necessity
    }
}
