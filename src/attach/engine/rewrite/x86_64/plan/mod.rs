//! Compiles a capture plan to x86-64. `vars::plan::interpret` is the reference for what each op
//! means.
//!
//! `rdi` points into the buffer, where the next change goes. `r9` counts the bytes of the slot. It lags behind the next chunk by a distance that is known here, so
//! that a run of chunks of fixed size moves it only once. `rsi` holds the address being read, `rdx`
//! a length, `rcx` an index and `r8` a hash; `rax` is scratch. Temporaries live in the thread's area.
//!
//! Any read may fault. The supervisor then sends the thread to the recovery noted for that
//! instruction. That costs a stop, so `address` first checks each pointer.

mod address;
mod cell;
mod chunk;
mod compiler;
mod compute;
mod memory;
mod string;

pub use compiler::registers_used;

use super::asm::{Assembler, CodeLabel, Emitted, emit, gs};
use super::guard::GuardRoutine;
use crate::attach::engine::rewrite::function::CopySite;
use crate::attach::engine::rewrite::layout::{ITERATIONS_LEFT, element};
use crate::attach::engine::rewrite::refusal::Unmovable;
use crate::base::LoadBias;
use crate::vars::plan::{Label, MAX_NESTING, Op, Slot};
use cell::CellWord;
use compiler::PlanCompiler;
use iced_x86::ConditionCode;
use iced_x86::code_asm::{r9, r9d};

/// Emits the site's plan. Its changes start at `rdi`, which ends up just past them.
pub fn compile(
    asm: &mut Assembler,
    site: &CopySite,
    bias: LoadBias,
    guard: GuardRoutine,
) -> Emitted {
    debug_assert_eq!(site.plan.slots.len(), site.cells.len());
    for (slot, &cell) in site.plan.slots.iter().zip(&site.cells) {
        compile_slot(&mut PlanCompiler::new(asm, site, bias, guard, cell), slot)?;
    }
    Ok(())
}

/// The flow of control within one slot.
struct SlotFlow {
    /// For each op, and for the end of the slot, its label if a jump leads there.
    targets: Vec<Option<CodeLabel>>,
    /// The first instruction of each open loop, the innermost last.
    open_loops: Vec<CodeLabel>,
}

impl SlotFlow {
    fn new(asm: &mut Assembler, slot: &Slot) -> SlotFlow {
        let mut targets = vec![None; slot.ops.len() + 1];
        for op in &slot.ops {
            if let Op::Jump { to } | Op::JumpIf { to, .. } = op {
                targets[to.0 as usize].get_or_insert_with(|| asm.label());
            }
        }
        SlotFlow {
            targets,
            open_loops: Vec::new(),
        }
    }

    fn target(&self, label: Label) -> CodeLabel {
        self.targets[label.0 as usize].expect("every jump's target has a label")
    }

    /// The offset of the counter for a loop inside those that are open.
    fn next_counter(&self) -> i32 {
        debug_assert!(self.open_loops.len() < MAX_NESTING);
        element(ITERATIONS_LEFT, self.open_loops.len())
    }
}

fn compile_slot(compiler: &mut PlanCompiler, slot: &Slot) -> Emitted {
    let mut flow = SlotFlow::new(compiler.asm, slot);
    let has_length = !compiler.cell.holds_one_value();
    if has_length {
        emit!(compiler.asm; xor(r9d, r9d));
    }
    for index in 0..=slot.ops.len() {
        if let Some(label) = flow.targets[index] {
            compiler.catch_up()?;
            compiler.asm.bind(label);
        }
        if let Some(&op) = slot.ops.get(index) {
            compile_op(compiler, op, &mut flow)?;
        }
    }
    debug_assert!(!compiler.opens_slot, "every slot emits a chunk");
    debug_assert!(flow.open_loops.is_empty());
    if has_length {
        compiler.catch_up()?;
        CellWord::length(compiler.cell).put(compiler.asm, r9)?;
    }
    Ok(())
}

fn compile_op(compiler: &mut PlanCompiler, op: Op, flow: &mut SlotFlow) -> Emitted {
    match op {
        Op::Jump { to } => {
            compiler.catch_up()?;
            compiler.asm.jump(flow.target(to));
        }
        Op::JumpIf {
            when,
            left,
            right,
            to,
        } => {
            compiler.catch_up()?;
            let condition = compute::compare(compiler, when, left, right)?;
            compiler.asm.jump_if(condition, flow.target(to));
        }
        Op::Repeat { times } => {
            compiler.catch_up()?;
            emit!(compiler.asm; mov(gs(flow.next_counter()), i32::from(times)));
            flow.open_loops.push(compiler.asm.label_here());
        }
        Op::EndRepeat => {
            compiler.catch_up()?;
            let head = flow.open_loops.pop().ok_or(Unmovable::Plan)?;
            emit!(compiler.asm; dec(gs(flow.next_counter())));
            compiler.asm.jump_if(ConditionCode::g, head);
        }
        Op::Set { to, value } => compute::set(compiler, to, value)?,
        Op::Compute {
            to,
            op,
            left,
            right,
        } => compute::arithmetic(compiler, to, op, left, right)?,
        Op::ThreadPointer { to } => compute::thread_pointer(compiler, to)?,
        Op::EmitValue(value) => compute::emit_value(compiler, value)?,
        Op::EmitVector(index) => compute::emit_vector(compiler, index)?,
        Op::Load { to, from, size } => memory::load(compiler, to, from, size)?,
        Op::EmitBytes { from, len, max } => memory::emit_bytes(compiler, from, len, max)?,
        Op::EmitDigest { from, len } => memory::emit_digest(compiler, from, len)?,
        Op::EmitString { from, max } => string::emit_string(compiler, from, max)?,
    }
    Ok(())
}
