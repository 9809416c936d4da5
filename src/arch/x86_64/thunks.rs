//! Retpolines: indirect jumps and returns, spelled so that the processor cannot predict them.
//!
//! ```text
//!         call landing          # the start; the stack is still the function's
//! spin:   pause; lfence; jmp spin
//! landing:
//!         mov %rax, (%rsp)      # for a jump to %rax; for a return, lea 8(%rsp), %rsp
//!         ret
//! ```
//!
//! A compiler puts one in a function of its own, or inline. An indirect call is a call of the
//! start. Thunks are recognised by their code, since inline ones have no symbol.

use super::decode::Sweep;
use crate::arch::flow::instruction::Image;
use crate::base::LinkAddr;
use iced_x86::{Instruction, Mnemonic, OpKind, Register};
use std::ops::Range;

/// The symbol of the return thunk. With `-mfunction-return=thunk-extern` its code can be anything.
pub const RETURN_THUNK_SYMBOL: &str = "__x86_return_thunk";

/// A thunk has fewer bytes than this, even with the padding that clang puts before its landing.
const MAX_THUNK_BYTES: u64 = 64;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ThunkKind {
    IndirectJump,
    Return,
}

#[derive(Clone, Debug)]
pub struct Thunk {
    pub kind: ThunkKind,
    pub code: Range<LinkAddr>,
    /// The instruction that the thunk's own call leads to.
    pub landing: LinkAddr,
}

/// The thunk that starts at `start`, if one does.
pub fn thunk_at(image: &dyn Image, start: LinkAddr) -> Option<Thunk> {
    let end = LinkAddr(start.0.checked_add(MAX_THUNK_BYTES)?);
    let mut opening = Sweep::new(image, &(start..end));
    let mut call = opening.next()?;
    if call.mnemonic() == Mnemonic::Endbr64 {
        call = opening.next()?;
    }
    let landing = LinkAddr(call.near_branch_target());
    if !call.is_call_near() || !(start..end).contains(&landing) {
        return None;
    }
    let spin = opening.next()?;
    if !matches!(
        spin.mnemonic(),
        Mnemonic::Pause | Mnemonic::Lfence | Mnemonic::Int3
    ) {
        return None;
    }
    let mut closing = Sweep::new(image, &(landing..end));
    let kind = kind_of(&closing.next()?)?;
    let ret = closing.next()?;
    if ret.mnemonic() != Mnemonic::Ret {
        return None;
    }
    Some(Thunk {
        kind,
        code: start..LinkAddr(ret.next_ip()),
        landing,
    })
}

/// The thunk whose own call leads to `landing`, if there is one.
pub fn thunk_landing_at(image: &dyn Image, landing: LinkAddr) -> Option<Thunk> {
    let end = LinkAddr(landing.0.checked_add(MAX_THUNK_BYTES)?);
    kind_of(&Sweep::new(image, &(landing..end)).next()?)?;
    (landing.0.saturating_sub(MAX_THUNK_BYTES)..landing.0)
        .rev()
        .filter_map(|start| thunk_at(image, LinkAddr(start)))
        .find(|thunk| thunk.landing == landing)
}

/// What the instruction at a landing does with the address that the thunk's call has pushed.
fn kind_of(instruction: &Instruction) -> Option<ThunkKind> {
    if instruction.memory_base() != Register::RSP || instruction.memory_index() != Register::None {
        return None;
    }
    match (instruction.mnemonic(), instruction.memory_displacement64()) {
        (Mnemonic::Mov, 0) if instruction.op0_kind() == OpKind::Memory => {
            Some(ThunkKind::IndirectJump)
        }
        (Mnemonic::Lea, 8) if instruction.op0_register() == Register::RSP => {
            Some(ThunkKind::Return)
        }
        _ => None,
    }
}
