//! Copies one function, with a stub in front of each site.
//!
//! Direct branches within the function go to the copy. An indirect jump looks its target up in a table with a word
//! for each byte of the function, so jump tables and computed gotos need no analysis.

use super::asm::{Asm, Emitted, Label, distance, emit, gs};
use super::function::{Decoded, Refusal, Text, is_call, needs_lookup, span};
use super::landmark::{Code, Meaning, Position, Undo};
use super::overlay::{INT3, Overlay};
use super::relocate::{go_on_at, relocate, running};
use super::stub::{self, Stub, Stubs};
use crate::arch::Reg;
use crate::attach::engine::rewrite::area::TARGET;
use crate::base::LoadBias;
use crate::dwarf::CfaRule;
use crate::trace::raw::SiteId;
use crate::vars::plan::Plan;
use iced_x86::code_asm::*;
use iced_x86::{Code as Opcode, ConditionCode, Instruction, OpKind, Register};
use std::sync::Arc;

/// A site, as its stub needs it.
pub struct Stubbed {
    pub pc: u64,
    pub site: SiteId,
    pub plan: Arc<Plan>,
    pub cfa: CfaRule,
}

/// Where an original instruction is in the copy.
#[derive(Clone, Copy, Debug)]
struct Moved {
    pc: u64,
    stub: u64,
    instruction: u64,
}

/// A function and its copy.
#[derive(Debug)]
pub struct Copied {
    pub code: Code,
    pub texts: Vec<Text>,
    moved: Vec<Moved>,
    /// Addresses in the overlay that a thread passes on its way, and what they stand for.
    waypoints: Vec<(u64, Position)>,
}

/// What is to be written into the target.
pub struct Patch {
    pub copy: Vec<u8>,
    /// One for each of the function's texts.
    pub overlays: Vec<Vec<u8>>,
}

impl Decoded {
    /// Builds the copy for the address `at`. `sites` are in rising order.
    pub fn copy(
        &self,
        at: u64,
        sites: &[Stubbed],
        how: Setting,
    ) -> Result<(Copied, Patch), Refusal> {
        if sites.iter().any(|site| self.index_of(site.pc).is_none()) {
            return Err(Refusal::Undecodable);
        }
        let lay_out = |text: &Text| {
            let entries: Vec<u64> = self
                .entries
                .iter()
                .copied()
                .filter(|pc| text.range().contains(pc))
                .collect();
            Overlay::lay_out(text.range(), &entries, self.calls_in(text.range()))
        };
        let overlays: Vec<Overlay> = self.texts.iter().map(lay_out).collect();
        let mut asm = Asm::at(at)?;
        let labels = self.instructions.iter().map(|_| asm.label()).collect();
        let tables = self.texts.iter().map(|_| asm.label()).collect();
        let stubs = Stubs::new(&mut asm, how.clock);
        let mut copier = Copier {
            function: self,
            asm,
            labels,
            tables,
            stubs,
            moved: Vec::new(),
            how,
        };
        copier.instructions(sites, &overlays)?;
        let (copy, code, moved) = copier.finish()?;

        let (mut waypoints, mut texts) = (Vec::new(), Vec::new());
        for (text, overlay) in self.texts.iter().zip(&overlays) {
            let kept = || {
                self.calls_in(text.range())
                    .filter(|call| overlay.keeps(call.clone()))
            };
            let copy_of = |pc| moved[moved.partition_point(|moved| moved.pc < pc)].stub;
            texts.push(overlay.text(&text.original, kept(), copy_of)?);
            waypoints.extend(kept().map(|call| {
                (
                    call.start,
                    Position {
                        pc: call.start,
                        fired: true,
                    },
                )
            }));
            waypoints.extend(
                overlay
                    .jumps
                    .iter()
                    .map(|&(pc, spot)| (spot, Position { pc, fired: false })),
            );
        }
        waypoints.sort_unstable_by_key(|(addr, _)| *addr);
        Ok((
            Copied {
                code,
                texts: self.texts.clone(),
                moved,
                waypoints,
            },
            Patch {
                copy,
                overlays: texts,
            },
        ))
    }
}

#[derive(Clone, Copy)]
pub struct Setting {
    pub bias: LoadBias,
    /// The address of the shared clock.
    pub clock: u64,
    pub exact_time: bool,
}

struct Copier<'f> {
    function: &'f Decoded,
    asm: Asm,
    /// One for each instruction, in front of its stub.
    labels: Vec<Label>,
    /// One for each text.
    tables: Vec<Label>,
    stubs: Stubs,
    moved: Vec<Moved>,
    how: Setting,
}

impl Copier<'_> {
    fn instructions(&mut self, sites: &[Stubbed], overlays: &[Overlay]) -> Emitted {
        let function = self.function;
        let (mut sites, mut checked_clock) = (sites.iter().peekable(), false);
        for (index, instruction) in function.instructions.iter().enumerate() {
            let pc = instruction.ip();
            let part = function.texts.partition_point(|text| text.start <= pc) - 1;
            let stub = self.asm.here();
            self.asm.bind(self.labels[index]);
            checked_clock &= !function.starts_run[index] && !self.how.exact_time;
            let mut arrival = Meaning::Program(Position { pc, fired: false }, Undo::default());
            while let Some(Stubbed {
                site, plan, cfa, ..
            }) = sites.next_if(|site| site.pc == pc)
            {
                let (bias, flags_live) = (self.how.bias, function.flags_live(index));
                let checks_clock = !std::mem::replace(&mut checked_clock, true);
                self.stubs.emit(
                    &mut self.asm,
                    &Stub {
                        pc,
                        site: *site,
                        plan,
                        cfa: *cfa,
                        bias,
                        flags_live,
                        checks_clock,
                    },
                )?;
                arrival = running(pc, Undo::default());
            }
            self.asm.mark(arrival);
            self.moved.push(Moved {
                pc,
                stub,
                instruction: self.asm.here(),
            });
            self.instruction(instruction, &function.texts[part], &overlays[part])?;
            if instruction.next_ip() == function.texts[part].range().end {
                let next = label_for(function, &self.labels, &mut self.asm, instruction.next_ip());
                go_on_at(&mut self.asm, instruction.next_ip(), next);
            }
        }
        Ok(())
    }

    fn instruction(
        &mut self,
        instruction: &Instruction,
        text: &Text,
        overlay: &Overlay,
    ) -> Emitted {
        if is_call(instruction) && overlay.keeps(span(instruction)) {
            let call = self.asm.label_at(instruction.ip());
            self.asm.jump(call);
            Ok(())
        } else if needs_lookup(instruction) {
            self.indirect_jump(instruction)
        } else {
            let label_for =
                |asm: &mut Asm, target| label_for(self.function, &self.labels, asm, target);
            relocate(
                &mut self.asm,
                instruction,
                text.from(instruction.ip()),
                label_for,
            )
        }
    }

    fn indirect_jump(&mut self, jump: &Instruction) -> Emitted {
        let (asm, position) = (
            &mut self.asm,
            Position {
                pc: jump.ip(),
                fired: true,
            },
        );
        let undo = stub::save(asm, position, &[Reg::RAX, Reg::RCX])?;
        let mut fetch = *jump;
        fetch.set_code(Opcode::Mov_r64_rm64);
        fetch.set_op1_kind(jump.op0_kind());
        fetch.set_op1_register(jump.op0_register());
        fetch.set_op0_kind(OpKind::Register);
        fetch.set_op0_register(Register::RCX);
        fetch.set_has_repne_prefix(false);
        asm.mark(Meaning::Program(position, undo));
        asm.instruction(&fetch)?;
        asm.mark(Meaning::Stub(position, undo));
        let undo = stub::save_flags(asm, position, undo)?;
        let found = asm.label();
        for (text, &table) in self.function.texts.iter().zip(&self.tables) {
            let elsewhere = asm.label();
            emit!(asm; mov(gs(TARGET), rcx); mov(rax, text.start.wrapping_neg()); add(rax, rcx));
            emit!(asm; cmp(rax, text.original.len() as i32));
            asm.jump_if(ConditionCode::ae, elsewhere);
            asm.load_address(rcx, table);
            emit!(asm; movsxd(rax, dword_ptr(rcx + rax * 4)); add(gs(TARGET), rax));
            asm.jump(found);
            asm.bind(elsewhere);
        }
        asm.bind(found);
        stub::restore(asm, undo)?;
        emit!(asm; jmp(gs(TARGET)));
        Ok(())
    }

    fn finish(mut self) -> Emitted<(Vec<u8>, Code, Vec<Moved>)> {
        self.stubs.finish(&mut self.asm)?;
        if self.function.instructions.iter().any(needs_lookup) {
            self.asm
                .raw(&[INT3; 4][..self.asm.here().wrapping_neg() as usize % 4]);
            for (text, &table) in self.function.texts.iter().zip(&self.tables) {
                let mut distances = vec![[0; 4]; text.original.len()];
                for moved in self
                    .moved
                    .iter()
                    .filter(|moved| text.range().contains(&moved.pc))
                {
                    distances[(moved.pc - text.start) as usize] =
                        distance(moved.pc, moved.stub)?.to_le_bytes();
                }
                self.asm.bind(table);
                self.asm.raw(distances.as_flattened());
            }
        }
        self.asm
            .finish()
            .map(|(bytes, code)| (bytes, code, self.moved))
    }
}

fn label_for(function: &Decoded, labels: &[Label], asm: &mut Asm, pc: u64) -> Label {
    function
        .index_of(pc)
        .map_or_else(|| asm.label_at(pc), |index| labels[index])
}

impl Copied {
    /// Where a thread at this position goes on in the copy.
    pub fn continuation(&self, position: Position) -> Option<u64> {
        let moved = self.moved[self
            .moved
            .binary_search_by_key(&position.pc, |moved| moved.pc)
            .ok()?];
        Some(if position.fired {
            moved.instruction
        } else {
            moved.stub
        })
    }

    /// What an address in the overlay stands for.
    pub fn position_in_overlay(&self, addr: u64) -> Position {
        let found = self
            .waypoints
            .binary_search_by_key(&addr, |(addr, _)| *addr);
        found.map_or(
            Position {
                pc: addr,
                fired: false,
            },
            |index| self.waypoints[index].1,
        )
    }
}
