//! Recognises callees that do more with their return address than to return there.
//!
//! The overlay puts a jump at each return address. A callee that reads the bytes there would see
//! that jump, and one that returns a little further on would land in the middle of it. Both are
//! idioms of hand-written code: arguments that follow the call, and `__morestack`. The callers of
//! such a function keep their traps.
//!
//! Only the start of a direct callee is examined, and no branch is followed. Merely loading the
//! return address, as `setjmp` and `__builtin_return_address` do, is harmless.

use super::relocate::is_call;
use iced_x86::{Decoder, DecoderOptions, FlowControl, Instruction, Mnemonic, OpKind, Register};

/// The idioms take two or three instructions. Unoptimised code takes a dozen or two.
const INSTRUCTIONS_EXAMINED: usize = 32;
const WORD_BYTES: i64 = 8;

/// Whether the instruction with this index is the call in the prologue of `-fsplit-stack`, whose
/// callee runs the code behind the following `ret`. It passes its arguments in `r10` and `r11`.
pub fn is_split_stack_call(function: &[Instruction], index: usize) -> bool {
    let Some([.., first, second, call, next]) = function.get(..index + 2) else {
        return false;
    };
    let passes_size = |instruction: &Instruction| {
        let to = instruction.op0_register().full_register();
        instruction.mnemonic() == Mnemonic::Mov && matches!(to, Register::R10 | Register::R11)
    };
    is_call(call) && next.mnemonic() == Mnemonic::Ret && (passes_size(first) || passes_size(second))
}

/// Whether the function at `addr`, whose bytes start `code`, reads through its return address or
/// changes it.
pub fn uses_return_address(code: &[u8], addr: u64) -> bool {
    let mut state = ReturnAddressCopies::at_entry();
    let decoder = Decoder::with_ip(64, code, addr, DecoderOptions::NONE);
    for instruction in decoder.into_iter().take(INSTRUCTIONS_EXAMINED) {
        if state.is_misused_by(&instruction) {
            return true;
        }
        let goes_on = matches!(
            instruction.flow_control(),
            FlowControl::Next | FlowControl::ConditionalBranch
        );
        if !goes_on || state.follow(&instruction).is_none() {
            break;
        }
    }
    false
}

/// Somewhere that can hold a word.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Holder {
    Register(Register),
    /// At this offset from where the stack pointer was at the function's entry.
    Stack(i64),
}

/// Where the call has put the return address.
const RETURN_SLOT: Holder = Holder::Stack(0);

/// What holds the return address, or a value computed from it, at one point of the callee.
struct ReturnAddressCopies {
    holders: Vec<Holder>,
    /// The offsets of `rsp` and, if it is a frame pointer, of `rbp`, as in `Holder::Stack`.
    rsp: i64,
    rbp: Option<i64>,
}

impl ReturnAddressCopies {
    fn at_entry() -> ReturnAddressCopies {
        ReturnAddressCopies {
            holders: vec![RETURN_SLOT],
            rsp: 0,
            rbp: None,
        }
    }

    fn is_misused_by(&self, instruction: &Instruction) -> bool {
        let reads_through_it = instruction.mnemonic() != Mnemonic::Lea
            && instruction.mnemonic() != Mnemonic::Nop
            && self.is_based_on_copy(instruction);
        let changes_it = self.destination(instruction) == Some(RETURN_SLOT);
        // A computed address that is pushed back is returned to.
        let returns_by_it = match instruction.mnemonic() {
            Mnemonic::Jmp => self.is_copy(self.operand(instruction, 0)),
            Mnemonic::Push => self.rsp == WORD_BYTES && self.is_copy(self.operand(instruction, 0)),
            _ => false,
        };
        reads_through_it || changes_it || returns_by_it
    }

    /// Moves past an instruction. `None` means that we have lost track of the stack pointer.
    fn follow(&mut self, instruction: &Instruction) -> Option<()> {
        let first = self.operand(instruction, 0);
        let second = self.operand(instruction, 1);
        let writes_rsp = self.destination(instruction) == Some(Holder::Register(Register::RSP));
        match instruction.mnemonic() {
            Mnemonic::Push => {
                self.rsp -= WORD_BYTES;
                self.set(Holder::Stack(self.rsp), self.is_copy(first));
            }
            Mnemonic::Pop => {
                self.set(first?, self.is_copy(Some(Holder::Stack(self.rsp))));
                self.rsp += WORD_BYTES;
            }
            Mnemonic::Sub if writes_rsp => self.rsp -= instruction.try_immediate(1).ok()? as i64,
            Mnemonic::Add if writes_rsp => self.rsp += instruction.try_immediate(1).ok()? as i64,
            _ if writes_rsp || instruction.is_stack_instruction() => return None,
            mnemonic => {
                let Some(destination) = self.destination(instruction) else {
                    return Some(());
                };
                let is_copy = match mnemonic {
                    Mnemonic::Mov => self.is_copy(second),
                    Mnemonic::Lea => self.is_based_on_copy(instruction),
                    Mnemonic::Add | Mnemonic::Inc | Mnemonic::Dec => self.is_copy(first),
                    // The difference of two addresses is none.
                    Mnemonic::Sub => self.is_copy(first) && second.is_none(),
                    _ => false,
                };
                self.set(destination, is_copy);
                let sets_up_frame = mnemonic == Mnemonic::Mov
                    && destination == Holder::Register(Register::RBP)
                    && second == Some(Holder::Register(Register::RSP));
                if sets_up_frame {
                    self.rbp = Some(self.rsp);
                }
            }
        }
        Some(())
    }

    fn set(&mut self, holder: Holder, is_copy: bool) {
        self.holders.retain(|&other| other != holder);
        if is_copy {
            self.holders.push(holder);
        }
        if holder == Holder::Register(Register::RBP) {
            self.rbp = None;
        }
    }

    fn is_copy(&self, holder: Option<Holder>) -> bool {
        holder.is_some_and(|holder| self.holders.contains(&holder))
    }

    fn is_based_on_copy(&self, instruction: &Instruction) -> bool {
        // String instructions name no base register.
        let base = match instruction.op1_kind() {
            OpKind::MemorySegRSI => Register::RSI,
            _ => instruction.memory_base(),
        };
        self.is_copy(Some(Holder::Register(base)))
    }

    /// What an instruction writes to, if we keep track of it.
    fn destination(&self, instruction: &Instruction) -> Option<Holder> {
        let only_reads = matches!(
            instruction.mnemonic(),
            Mnemonic::Cmp | Mnemonic::Test | Mnemonic::Push | Mnemonic::Nop
        );
        // A locked instruction that changes nothing at the top of the stack serves as a fence.
        if only_reads || instruction.has_lock_prefix() {
            return None;
        }
        self.operand(instruction, 0)
    }

    fn operand(&self, instruction: &Instruction, index: u32) -> Option<Holder> {
        if index >= instruction.op_count() {
            return None;
        }
        match instruction.op_kind(index) {
            OpKind::Register => {
                let register = instruction.op_register(index).full_register();
                Some(Holder::Register(register))
            }
            OpKind::Memory if instruction.memory_index() == Register::None => {
                let base = match instruction.memory_base() {
                    Register::RSP => self.rsp,
                    Register::RBP => self.rbp?,
                    _ => return None,
                };
                Some(Holder::Stack(
                    base + instruction.memory_displacement64() as i64,
                ))
            }
            _ => None,
        }
    }
}
