//! Where the trap for each site goes.
//!
//! A site's trap may stand anywhere that is reached exactly when the site is, with all that its plan reads unchanged.
//! So it slides forwards along straight code, to an instruction that the kernel emulates or to the next site's trap,
//! which then serves both. It passes nothing that could fault, since the last line before a crash is the one that
//! matters most. A site on an instruction that cannot take a uprobe at all is less choosy, and may also go backwards.
//! Traps never overtake each other.

use super::hazard::{self, Verdict};
use super::{interpreter::scratch, trial};
use crate::arch::Reg;
use crate::attach::target::rseq::{IN_SEQUENCE, Sequences};
use crate::base::LinkAddr;
use crate::dwarf::{CfaRule, Module};
use crate::probe::Armed;
use crate::vars::plan::{Address, Op, Operand, Plan};
use iced_x86::{
    Decoder, FlowControl, Instruction, InstructionInfoFactory, Mnemonic, OpAccess, Register,
    UsedMemory,
};
use rustc_hash::{FxHashMap, FxHashSet};
use std::collections::BTreeMap;
use std::sync::Arc;

/// In instructions.
const MAX_SLIDE: usize = 16;
const MAX_INSTRUCTION_BYTES: u64 = 15;

pub struct Site {
    pub armed: Armed,
    pub plan: Arc<Plan>,
    pub frame: CfaRule,
}

pub enum Stop {
    Site(Site),
    /// The dynamic loader says that it has mapped or unmapped something.
    LoaderHook(LinkAddr),
}

pub struct Trap {
    pub addr: LinkAddr,
    /// In firing order.
    pub stops: Vec<Stop>,
}

#[derive(Default)]
pub struct Placed {
    pub traps: Vec<Trap>,
    /// The sites that have no trap, and why.
    pub skipped: Vec<(Armed, &'static str)>,
}

impl Stop {
    fn addr(&self) -> LinkAddr {
        match self {
            Stop::Site(site) => site.armed.addr,
            Stop::LoaderHook(addr) => *addr,
        }
    }

    pub fn armed(&self) -> Option<Armed> {
        if let Stop::Site(site) = self {
            Some(site.armed)
        } else {
            None
        }
    }

    fn max_bytes(&self) -> usize {
        if let Stop::Site(site) = self {
            site.plan.max_bytes().saturating_add(16)
        } else {
            0
        }
    }
}

impl Trap {
    pub fn semaphore(&self) -> Option<LinkAddr> {
        self.stops.iter().find_map(|stop| stop.armed()?.semaphore)
    }
}

/// `is_occupied` tells where another tracer has a breakpoint.
pub fn place(
    module: &Module,
    mut stops: Vec<Stop>,
    is_occupied: &dyn Fn(LinkAddr) -> bool,
) -> Placed {
    let ((traps, functions), sequences) = (Default::default(), Sequences::of(module));
    let mut placer = Placer {
        module,
        is_occupied,
        sequences,
        traps,
        functions,
        info: InstructionInfoFactory::new(),
    };
    let mut skipped = Vec::new();
    stops.sort_by_key(Stop::addr);
    for stop in stops.into_iter().rev() {
        match placer.position(&stop) {
            Ok(addr) => {
                let (bytes, stops) = placer.traps.entry(addr).or_default();
                *bytes += stop.max_bytes();
                stops.insert(0, stop);
            }
            Err(reason) => skipped.extend(stop.armed().map(|armed| (armed, reason))),
        }
    }
    Placed {
        traps: placer
            .traps
            .into_iter()
            .map(|(addr, (_, stops))| Trap { addr, stops })
            .collect(),
        skipped,
    }
}

struct Placer<'m> {
    module: &'m Module,
    is_occupied: &'m dyn Fn(LinkAddr) -> bool,
    sequences: Sequences,
    /// Those of the sites at higher addresses, with the most that each can emit.
    traps: BTreeMap<LinkAddr, (usize, Vec<Stop>)>,
    /// By entry.
    functions: FxHashMap<LinkAddr, Arc<Function>>,
    info: InstructionInfoFactory,
}

#[derive(Default)]
struct Function {
    /// Where control arrives other than from the instruction before; `None` if that could be anywhere.
    joins: Option<FxHashSet<u64>>,
    starts: Vec<u64>,
    /// Compilers keep data below the stack pointer only in functions that don't.
    calls: bool,
}

impl<'m> Placer<'m> {
    fn position(&mut self, stop: &Stop) -> Result<LinkAddr, &'static str> {
        let addr = stop.addr();
        let here = self.fitness(addr).and_then(|_| {
            self.has_room(addr, stop)
                .then_some(addr)
                .ok_or("the values at one instruction are too large for a uprobe")
        });
        let Stop::Site(site) = stop else { return here };
        if site.armed.semaphore.is_some() {
            return here;
        }
        let reads = Reads::of(site);
        let better = self.slide(stop, &reads, here.is_err());
        better
            .map_or(here, Ok)
            .or_else(|reason| self.step_back(stop, &reads).ok_or(reason))
    }

    fn has_room(&self, addr: LinkAddr, stop: &Stop) -> bool {
        self.traps
            .get(&addr)
            .map_or(0, |(bytes, _)| *bytes)
            .saturating_add(stop.max_bytes())
            <= scratch::MAX_HITS_BYTES as usize
    }

    /// Whether a trap here is cheap, or why there can be none.
    fn fitness(&mut self, addr: LinkAddr) -> Result<bool, &'static str> {
        let (instruction, bytes) = self
            .decode(addr)
            .ok_or("the site is outside the file's code")?;
        match hazard::judge(&instruction, bytes) {
            Verdict::Unfit(reason) => Err(reason),
            _ if self.sequences.forbid_trap_at(self.module, addr) => Err(IN_SEQUENCE),
            _ if (self.is_occupied)(addr) => {
                Err("a uprobe would take over another tracer's breakpoint")
            }
            Verdict::Cheap => Ok(true),
            Verdict::Stepped => Ok(false),
            Verdict::NeedsStack if self.function(addr).calls => Ok(false),
            Verdict::NeedsStack => {
                Err("a uprobe on a 5-byte no-op can overwrite a leaf function's variables")
            }
            Verdict::NeedsVex if trial::understands_vex() => Ok(false),
            Verdict::NeedsVex => Err("this kernel's uprobes misread some AVX instructions"),
        }
    }

    fn slide(&mut self, stop: &Stop, reads: &Reads, must: bool) -> Option<LinkAddr> {
        let (mut addr, mut passed, mut found) = (stop.addr(), Vec::new(), None);
        for _ in 0..MAX_SLIDE {
            let taken = self.traps.contains_key(&addr);
            match self.fitness(addr) {
                Ok(cheap) if (cheap || taken || must) && self.has_room(addr, stop) => {
                    found = Some(addr);
                    break;
                }
                _ if taken => break,
                _ => {}
            }
            let (instruction, _) = self.decode(addr)?;
            if !self.leaves_alone(&instruction, reads, must) {
                break;
            }
            addr = LinkAddr(instruction.next_ip());
            passed.push(addr.0);
        }
        let found = found?;
        if passed.is_empty() {
            return Some(found);
        }
        let function = self.function(stop.addr());
        let joins = function.joins.as_ref()?;
        passed
            .iter()
            .all(|addr| !joins.contains(addr) && function.starts.binary_search(addr).is_ok())
            .then_some(found)
    }

    fn step_back(&mut self, stop: &Stop, reads: &Reads) -> Option<LinkAddr> {
        let function = self.function(stop.addr());
        let index = function.starts.binary_search(&stop.addr().0).ok()?;
        let before = LinkAddr(function.starts[index.checked_sub(1)?]);
        let (instruction, _) = self.decode(before)?;
        let only_way = instruction.next_ip() == stop.addr().0
            && !function.joins.as_ref()?.contains(&stop.addr().0);
        let fits = self.fitness(before).is_ok() && self.has_room(before, stop);
        (only_way && fits && self.leaves_alone(&instruction, reads, true)).then_some(before)
    }

    /// Whether a plan gives the same before and after the instruction, and control goes from one to the other.
    fn leaves_alone(&mut self, instruction: &Instruction, reads: &Reads, may_fault: bool) -> bool {
        let writes = |access| {
            !matches!(
                access,
                OpAccess::None | OpAccess::Read | OpAccess::CondRead | OpAccess::NoMemAccess
            )
        };
        let is_global = |memory: &UsedMemory| {
            memory.base() == Register::None && memory.index() == Register::None
        };
        let is_safe = |memory: &UsedMemory| {
            let in_frame =
                memory.base() == Register::RSP || dwarf_number(memory.base()) == Some(reads.frame);
            is_global(memory) || (in_frame && memory.index() == Register::None)
        };
        let info = self.info.info(instruction);
        let clobbers = info.used_registers().iter().any(|used| {
            writes(used.access())
                && dwarf_number(used.register())
                    .is_some_and(|reg| reads.registers & 1 << reg.0 != 0)
        });
        let overwrites = info
            .used_memory()
            .iter()
            .filter(|memory| writes(memory.access()))
            .any(|memory| match reads.memory {
                Reach::Nothing => false,
                Reach::Frame => !is_global(memory),
                Reach::Anything => true,
            });
        let faults = !info.used_memory().iter().all(is_safe)
            || matches!(instruction.mnemonic(), Mnemonic::Div | Mnemonic::Idiv);
        let plain = instruction.flow_control() == FlowControl::Next
            && !instruction.is_privileged()
            && instruction.mnemonic() != Mnemonic::Wrfsbase;
        plain && !clobbers && !overwrites && (may_fault || !faults)
    }

    fn decode(&self, addr: LinkAddr) -> Option<(Instruction, &'m [u8])> {
        let up_to = |length| {
            self.module
                .bytes(addr..LinkAddr(addr.0.checked_add(length)?))
        };
        let bytes = (1..=MAX_INSTRUCTION_BYTES).rev().find_map(up_to)?;
        let instruction = Decoder::with_ip(64, bytes, addr.0, 0).decode();
        Some((instruction, bytes.get(..instruction.len())?))
    }

    fn function(&mut self, addr: LinkAddr) -> Arc<Function> {
        let Some(body) = self.module.body_at(addr).filter(|body| body.compiled) else {
            return Arc::default();
        };
        let survey = || {
            let pads = body.landing_pads.as_ref();
            let joins = pads.map(|pads| {
                pads.iter()
                    .chain([&body.entry])
                    .map(|addr| addr.0)
                    .collect()
            });
            let mut function = Function {
                joins,
                ..Function::default()
            };
            for range in &body.ranges {
                let bytes = self.module.bytes(range.clone()).unwrap_or_default();
                Decoder::with_ip(64, bytes, range.start.0, 0)
                    .into_iter()
                    .for_each(|it| function.add(&it));
            }
            Arc::new(function)
        };
        self.functions
            .entry(body.entry)
            .or_insert_with(survey)
            .clone()
    }
}

impl Function {
    fn add(&mut self, instruction: &Instruction) {
        self.starts.push(instruction.ip());
        self.calls |= matches!(instruction.mnemonic(), Mnemonic::Call);
        if instruction.is_invalid() || instruction.flow_control() == FlowControl::IndirectBranch {
            self.joins = None;
        }
        if let Some(joins) = &mut self.joins {
            joins.insert(instruction.near_branch_target());
        }
    }
}

fn dwarf_number(register: Register) -> Option<Reg> {
    use Register::*;
    let general = [
        RAX, RDX, RCX, RBX, RSI, RDI, RBP, RSP, R8, R9, R10, R11, R12, R13, R14, R15,
    ];
    general
        .iter()
        .position(|&full| full == register.full_register())
        .map(|number| Reg(number as u16))
}

/// What a site's record depends on.
struct Reads {
    /// A bit for each, by its DWARF number.
    registers: u64,
    memory: Reach,
    frame: Reg,
}

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Reach {
    Nothing,
    Frame,
    Anything,
}

impl Reads {
    fn of(site: &Site) -> Reads {
        let mut reads = Reads {
            registers: 1 << site.frame.reg.0,
            memory: Reach::Nothing,
            frame: site.frame.reg,
        };
        for op in site.plan.slots.iter().flat_map(|slot| &slot.ops) {
            match *op {
                Op::Set { value, .. } | Op::EmitValue(value) => reads.operand(value),
                Op::Compute { left, right, .. } | Op::JumpIf { left, right, .. } => {
                    reads.operand(left);
                    reads.operand(right);
                }
                Op::Load { from, .. } | Op::EmitString { from, .. } => reads.address(from),
                Op::EmitBytes { from, len, .. } | Op::EmitDigest { from, len } => {
                    reads.address(from);
                    reads.operand(len);
                }
                Op::ThreadPointer { .. }
                | Op::Jump { .. }
                | Op::Repeat { .. }
                | Op::EndRepeat
                | Op::EmitVector(_) => {}
            }
        }
        reads
    }

    fn operand(&mut self, operand: Operand) {
        if let Operand::Reg(reg) = operand {
            self.registers |= 1 << reg.0;
        }
    }

    fn address(&mut self, address: Address) {
        self.operand(address.base);
        let in_frame = [Reg::RSP, self.frame]
            .map(Operand::Reg)
            .contains(&address.base);
        self.memory = self.memory.max(if in_frame {
            Reach::Frame
        } else {
            Reach::Anything
        });
    }
}
