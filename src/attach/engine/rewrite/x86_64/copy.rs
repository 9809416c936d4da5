//! Copies one function, with a stub in front of each site.
//!
//! Direct branches within the function go to the copy. An indirect jump looks its target up in a
//! table with an entry for each byte of the function, so jump tables and computed gotos need no
//! analysis. The copy is laid out as the instructions with their stubs, then the stubs' cold code and
//! subroutines, and then those tables.

use super::asm::{Assembler, CodeLabel, Emitted, distance, emit, gs};
use super::borrow::{restore, save_flags, save_registers};
use super::function::{MovableFunction, needs_lookup, span};
use super::landmark::{CodeMap, Meaning, Undo};
use super::overlay::{INT3, Overlay};
use super::relocate::{doing_work_of, go_on_at, is_call, relocate};
use super::step::{emit_step, is_idle};
use super::stub::{StubNeeds, StubWriter};
use super::system_call;
use crate::arch::Reg;
use crate::attach::engine::rewrite::function::{
    CopyOptions, CopyPatch, CopySite, FunctionText, ProgramPoint,
};
use crate::attach::engine::rewrite::layout::JUMP_TARGET;
use crate::attach::engine::rewrite::refusal::CopyRefusal;
use iced_x86::code_asm::*;
use iced_x86::{Code, ConditionCode, Instruction, OpKind, Register};

/// An entry of a lookup table is the distance from an original instruction to its stub, or 0 where
/// no instruction starts.
const LOOKUP_ENTRY_BYTES: usize = 4;

/// Where an original instruction is in the copy.
#[derive(Clone, Copy, Debug)]
struct MovedInstruction {
    pc: u64,
    /// The same as `instruction` unless it has a site.
    stub: u64,
    instruction: u64,
}

/// An address in the overlay that a thread passes on its way, and what it stands for.
#[derive(Clone, Copy, Debug)]
struct Waypoint {
    addr: u64,
    point: ProgramPoint,
}

/// A function and its copy.
#[derive(Debug)]
pub struct FunctionCopy {
    pub code: CodeMap,
    pub texts: Vec<FunctionText>,
    /// As in `CopyOptions`.
    pub logs_calls: bool,
    /// In rising order.
    moved: Vec<MovedInstruction>,
    /// In rising order.
    waypoints: Vec<Waypoint>,
}

impl FunctionCopy {
    /// Where a thread at this point goes on in the copy, if an instruction starts there.
    pub fn continuation(&self, point: ProgramPoint) -> Option<u64> {
        let index = self
            .moved
            .binary_search_by_key(&point.pc, |moved| moved.pc)
            .ok()?;
        let moved = self.moved[index];
        if point.fired {
            Some(moved.instruction)
        } else {
            Some(moved.stub)
        }
    }

    /// What an address in the overlay stands for.
    pub fn position_in_overlay(&self, addr: u64) -> ProgramPoint {
        let found = self
            .waypoints
            .binary_search_by_key(&addr, |waypoint| waypoint.addr);
        match found {
            Ok(index) => self.waypoints[index].point,
            Err(_) => ProgramPoint::before_site(addr),
        }
    }
}

impl MovableFunction {
    /// Builds the copy for the address `at`. `sites` are in rising order.
    pub fn copy(
        &self,
        at: u64,
        sites: &[CopySite],
        options: CopyOptions,
    ) -> Result<(FunctionCopy, CopyPatch), CopyRefusal> {
        debug_assert!(sites.is_sorted_by_key(|site| site.pc));
        debug_assert!(sites.is_empty() || !options.steps);
        if sites.iter().any(|site| self.index_of(site.pc).is_none()) {
            return Err(CopyRefusal::Undecodable);
        }
        let mut copier = Copier::new(self, at, options)?;
        copier.instructions(sites)?;
        Ok(copier.finish()?)
    }
}

/// One contiguous part of the function that is being copied.
struct CopiedPart<'f> {
    text: &'f FunctionText,
    overlay: Overlay,
    lookup_table: CodeLabel,
}

struct Copier<'f> {
    function: &'f MovableFunction,
    asm: Assembler,
    parts: Vec<CopiedPart<'f>>,
    /// One for each instruction, in front of its stub.
    labels: Vec<CodeLabel>,
    stubs: StubWriter,
    options: CopyOptions,
    moved: Vec<MovedInstruction>,
}

impl<'f> Copier<'f> {
    fn new(function: &'f MovableFunction, at: u64, options: CopyOptions) -> Emitted<Copier<'f>> {
        let mut asm = Assembler::at(at)?;
        let mut parts = Vec::new();
        for text in &function.texts {
            let mut entries = function.entries.clone();
            entries.retain(|entry| text.range().contains(entry));
            parts.push(CopiedPart {
                text,
                overlay: Overlay::lay_out(text.range(), &entries, function.calls_in(text.range())),
                lookup_table: asm.label(),
            });
        }
        Ok(Copier {
            function,
            parts,
            labels: function.instructions.iter().map(|_| asm.label()).collect(),
            stubs: StubWriter::new(&mut asm, options),
            asm,
            options,
            moved: Vec::new(),
        })
    }

    /// Emits every instruction of the function, each after the stubs of its sites.
    fn instructions(&mut self, sites: &[CopySite]) -> Emitted {
        let function = self.function;
        let mut sites = sites.iter().peekable();
        let mut run_has_seen_clock = false;
        for (index, instruction) in function.instructions.iter().enumerate() {
            let pc = instruction.ip();
            if function.starts_run[index] || self.options.exact_time {
                run_has_seen_clock = false;
            }
            let stub = self.asm.here();
            self.asm.bind(self.labels[index]);
            let mut point = ProgramPoint::before_site(pc);
            // This comes first, because the kernel restarts a call by going back one instruction.
            if index > 0 && self.is_logged_call(index - 1) {
                system_call::after_call(&mut self.asm, pc, &self.stubs.stamp)?;
            }
            if self.options.steps && !is_idle(instruction) && !function.follows_prefix(index) {
                emit_step(&mut self.asm, instruction)?;
                point = ProgramPoint::after_site(pc);
            }
            while let Some(site) = sites.next_if(|site| site.pc == pc) {
                let needs = StubNeeds {
                    flags_live: function.flags_live(index),
                    checks_clock: !run_has_seen_clock,
                };
                self.stubs.emit(&mut self.asm, site, needs)?;
                run_has_seen_clock = true;
                point = ProgramPoint::after_site(pc);
            }
            if self.is_logged_call(index) {
                system_call::before_call(&mut self.asm, point, instruction.next_ip())?;
            }
            self.asm.mark(Meaning::Program(point, Undo::NOTHING));
            self.moved.push(MovedInstruction {
                pc,
                stub,
                instruction: self.asm.here(),
            });
            self.instruction(instruction)?;
        }
        debug_assert!(sites.next().is_none(), "a site has no stub");
        Ok(())
    }

    fn is_logged_call(&self, index: usize) -> bool {
        let instruction = &self.function.instructions[index];
        self.options.logs_calls
            && instruction.code() == Code::Syscall
            && self.function.index_of(instruction.next_ip()).is_some()
    }

    fn instruction(&mut self, instruction: &Instruction) -> Emitted {
        let pc = instruction.ip();
        let part = &self.parts[self.parts.partition_point(|part| part.text.start <= pc) - 1];
        let label_for = |asm: &mut Assembler, target| match self.function.index_of(target) {
            Some(index) => self.labels[index],
            None => asm.label_at(target),
        };
        if is_call(instruction) && part.overlay.keeps(span(instruction)) {
            let original_call = self.asm.label_at(pc);
            self.asm.jump(original_call);
        } else if needs_lookup(instruction) {
            indirect_jump(&mut self.asm, instruction, &self.parts)?;
        } else {
            let bytes = part.text.bytes_from(pc);
            relocate(&mut self.asm, instruction, bytes, label_for)?;
        }
        // Hand-written code may run off its end into whatever follows.
        if instruction.next_ip() == part.text.range().end {
            let next = label_for(&mut self.asm, instruction.next_ip());
            go_on_at(&mut self.asm, instruction.next_ip(), next);
        }
        Ok(())
    }

    fn finish(mut self) -> Emitted<(FunctionCopy, CopyPatch)> {
        self.stubs.finish(&mut self.asm)?;
        if self.function.instructions.iter().any(needs_lookup) {
            lookup_tables(&mut self.asm, &self.parts, &self.moved)?;
        }
        let (bytes, code) = self.asm.finish()?;
        let mut copy = FunctionCopy {
            code,
            texts: self.function.texts.clone(),
            logs_calls: self.options.logs_calls,
            moved: self.moved,
            waypoints: Vec::new(),
        };
        let mut overlays = Vec::new();
        for CopiedPart { text, overlay, .. } in &self.parts {
            let mut kept_calls: Vec<_> = self.function.calls_in(text.range()).collect();
            kept_calls.retain(|call| overlay.keeps(call.clone()));
            for call in &kept_calls {
                copy.waypoints.push(Waypoint {
                    addr: call.start,
                    point: ProgramPoint::after_site(call.start),
                });
            }
            for jump in &overlay.jumps {
                copy.waypoints.push(Waypoint {
                    addr: jump.near_jump,
                    point: ProgramPoint::before_site(jump.entry),
                });
            }
            let copy_of = |entry| {
                copy.continuation(ProgramPoint::before_site(entry))
                    .expect("an instruction starts at every entry")
            };
            overlays.push(overlay.text(&text.original, kept_calls.into_iter(), copy_of)?);
        }
        copy.waypoints
            .sort_unstable_by_key(|waypoint| waypoint.addr);
        let patch = CopyPatch {
            copy: bytes,
            overlays,
        };
        Ok((copy, patch))
    }
}

/// Emits a jump to where `jump` would go, or to the copy of that if it lies in the function.
fn indirect_jump(asm: &mut Assembler, jump: &Instruction, parts: &[CopiedPart]) -> Emitted {
    let point = ProgramPoint::after_site(jump.ip());
    let undo = save_registers(asm, point, &[Reg::RAX, Reg::RCX])?;
    // If the target cannot be fetched, that is the program's own fault.
    asm.mark(doing_work_of(jump.ip(), undo));
    asm.instruction(&move_target_to_rcx(jump))?;
    asm.mark(Meaning::Stub(point, undo));
    let undo = save_flags(asm, point, undo)?;

    let done = asm.label();
    for part in parts {
        let not_in_part = asm.label();
        emit!(asm;
            mov(gs(JUMP_TARGET), rcx);
            mov(rax, part.text.start.wrapping_neg());
            add(rax, rcx);
            cmp(rax, part.text.original.len() as i32);
        );
        asm.jump_if(ConditionCode::ae, not_in_part);
        asm.load_address(rcx, part.lookup_table);
        emit!(asm;
            movsxd(rax, dword_ptr(rcx + rax * LOOKUP_ENTRY_BYTES as u32));
            add(gs(JUMP_TARGET), rax);
        );
        asm.jump(done);
        asm.bind(not_in_part);
    }
    asm.bind(done);
    restore(asm, undo)?;
    emit!(asm; jmp(gs(JUMP_TARGET)));
    Ok(())
}

/// Turns `jmp OPERAND` into `mov rcx, OPERAND`.
fn move_target_to_rcx(jump: &Instruction) -> Instruction {
    let mut fetch = *jump;
    fetch.set_code(Code::Mov_r64_rm64);
    fetch.set_op1_kind(jump.op0_kind());
    fetch.set_op1_register(jump.op0_register());
    fetch.set_op0_kind(OpKind::Register);
    fetch.set_op0_register(Register::RCX);
    // On a jump this prefix is `bnd`, and on a move it is not allowed.
    fetch.set_has_repne_prefix(false);
    fetch
}

fn lookup_tables(asm: &mut Assembler, parts: &[CopiedPart], moved: &[MovedInstruction]) -> Emitted {
    while !asm.here().is_multiple_of(LOOKUP_ENTRY_BYTES as u64) {
        asm.raw(&[INT3]);
    }
    for part in parts {
        let mut table = vec![[0; LOOKUP_ENTRY_BYTES]; part.text.original.len()];
        for moved in moved {
            if part.text.range().contains(&moved.pc) {
                let index = (moved.pc - part.text.start) as usize;
                table[index] = distance(moved.pc, moved.stub)?.to_le_bytes();
            }
        }
        asm.bind(part.lookup_table);
        asm.raw(table.as_flattened());
    }
    Ok(())
}
