//! Compiles a capture plan to x86-64. `vars::interpret` is the reference for what each op means.
//!
//! `rdi` points into the buffer, and lags behind by a distance known here, so that a run of chunks of fixed size
//! moves it once. `rsi` holds the address being read, `rdx` a length and `rcx` an index; `rax` and `r8` are scratch.
//! Temporaries live in the thread's area.
//!
//! Any read may fault. The supervisor then sends the thread to the recovery noted for that instruction. That costs a
//! stop, so pointers are first checked against the null page, the end of user space, and the pages that faulted.

use super::asm::{Asm, Emitted, Label, Unmovable, emit, gs};
use super::landmark::Meaning;
use super::stub::{Cold, Stub, register, saved};
use crate::arch::Reg;
use crate::attach::engine::rewrite::area::{
    BAD_PAGES, HIGHS, MULTIPLIER, ONES, TEMPORARIES, TURNS,
};
use crate::vars::capture::{ChunkKind, DIGEST_INCOMPLETE, DIGEST_ROTATION, Header};
use crate::vars::plan::{Address, Arithmetic, Comparison, MAX_SCAN_BYTES, Op, Operand, Slot, Temp};
use iced_x86::ConditionCode as When;
use iced_x86::code_asm::*;

pub const BORROWED: [Reg; 6] = [Reg::RAX, Reg::RDX, Reg::RCX, Reg::RSI, Reg::RDI, Reg::R8];

/// Reads of a known length up to this are copied without a loop.
const UNROLLED_BYTES: u64 = 96;

/// Emits the stub's plan. Its chunks start `lag` bytes beyond `rdi`, which ends up just beyond them.
pub fn compile(asm: &mut Asm, cold: &mut Cold, stub: &Stub, meaning: Meaning, lag: i32) -> Emitted {
    let mut compiler = Compiler {
        asm,
        cold,
        stub,
        meaning,
        lag,
        opens_slot: false,
    };
    for slot in &stub.plan.slots {
        compiler.slot(slot)?;
    }
    compiler.catch_up()
}

struct Compiler<'a> {
    asm: &'a mut Asm,
    cold: &'a mut Cold,
    stub: &'a Stub<'a>,
    /// What all of this code means, cold parts included.
    meaning: Meaning,
    /// The next chunk goes this far beyond `rdi`.
    lag: i32,
    /// The next chunk is its slot's first.
    opens_slot: bool,
}

fn temporary(temp: Temp) -> AsmMemoryOperand {
    gs(TEMPORARIES + i32::from(temp.0) * 8)
}

/// The top 16 bits of a header.
fn header_bits(kind: ChunkKind, len: u16, opens_slot: bool) -> u32 {
    (Header::new(kind, 0, len, opens_slot).0 >> 48) as u32
}

/// Writes the header of a chunk about the address in `rsi`.
fn header(asm: &mut Asm, lag: i32, bits: u32) -> Emitted {
    emit!(asm; mov(qword_ptr(rdi + lag), rsi); mov(word_ptr(rdi + lag + 6), bits));
    Ok(())
}

fn jump_target(op: &Op) -> Option<usize> {
    match *op {
        Op::Jump { to } | Op::JumpIf { to, .. } => Some(to.0 as usize),
        _ => None,
    }
}

impl Compiler<'_> {
    fn slot(&mut self, slot: &Slot) -> Emitted {
        let mut labels: Vec<Option<Label>> = vec![None; slot.ops.len() + 1];
        for target in slot.ops.iter().filter_map(jump_target) {
            labels[target].get_or_insert_with(|| self.asm.label());
        }
        let mut loops = Vec::new();
        self.opens_slot = true;
        for (index, label) in labels.iter().enumerate() {
            if let Some(label) = *label {
                self.catch_up()?;
                self.asm.bind(label);
            }
            if let Some(op) = slot.ops.get(index) {
                self.op(
                    op,
                    jump_target(op).and_then(|target| labels[target]),
                    &mut loops,
                )?;
            }
        }
        Ok(())
    }

    /// Paths that meet must agree on the lag, so it is 0 at every jump and label of the plan.
    fn catch_up(&mut self) -> Emitted {
        if self.lag != 0 {
            emit!(self.asm; add(rdi, std::mem::take(&mut self.lag)));
        }
        Ok(())
    }

    /// Returns the label of code that is emitted later, out of the way.
    fn later(&mut self, code: impl FnOnce(&mut Asm) -> Emitted + 'static) -> Label {
        let (label, meaning) = (self.asm.label(), self.meaning);
        self.cold.push(Box::new(move |asm| {
            asm.bind(label);
            asm.mark(meaning);
            code(asm)
        }));
        label
    }

    fn op(&mut self, op: &Op, target: Option<Label>, loops: &mut Vec<Label>) -> Emitted {
        if target.is_some() || matches!(op, Op::Repeat { .. } | Op::EndRepeat) {
            self.catch_up()?;
        }
        match *op {
            Op::Set { to, value } => {
                let value = self.operand(value, rax)?;
                emit!(self.asm; mov(temporary(to), value));
            }
            Op::Compute {
                to,
                op,
                left,
                right,
            } => self.compute(to, op, left, right)?,
            Op::Load { to, from, size } => self.load(to, from, size)?,
            Op::ThreadPointer { to } => self.thread_pointer(to)?,
            Op::Jump { .. } => self.asm.jump(target.ok_or(Unmovable::Instruction)?),
            Op::JumpIf {
                when, left, right, ..
            } => {
                let (left, right) = (self.operand(left, rax)?, self.operand(right, rcx)?);
                emit!(self.asm; cmp(left, right));
                self.asm
                    .jump_if(condition(when), target.ok_or(Unmovable::Instruction)?);
            }
            Op::Repeat { times } => {
                emit!(self.asm; mov(gs(TURNS + loops.len() as i32 * 8), i32::from(times)));
                loops.push(self.asm.label_here());
            }
            Op::EndRepeat => {
                let head = loops.pop().ok_or(Unmovable::Instruction)?;
                emit!(self.asm; dec(gs(TURNS + loops.len() as i32 * 8)));
                self.asm.jump_if(When::g, head);
            }
            Op::EmitValue(value) => {
                let (value, data) = (self.operand(value, rcx)?, self.value_header(8)?);
                emit!(self.asm; mov(qword_ptr(rdi + data), value));
            }
            Op::EmitVector(index) => {
                let vectors = [
                    xmm0, xmm1, xmm2, xmm3, xmm4, xmm5, xmm6, xmm7, xmm8, xmm9, xmm10, xmm11,
                    xmm12, xmm13, xmm14, xmm15,
                ];
                let data = self.value_header(16)?;
                emit!(self.asm; movups(xmmword_ptr(rdi + data), vectors[usize::from(index)]));
            }
            Op::EmitBytes {
                from,
                len: Operand::Const(len @ 1..=UNROLLED_BYTES),
                max,
            } if len <= u64::from(max) => {
                self.few_bytes(from, len as i32)?;
            }
            Op::EmitBytes { from, len, max } => self.bytes(from, len, max)?,
            Op::EmitString { from, max } => self.string(from, max)?,
            Op::EmitDigest { from, len } => self.digest(from, len)?,
        }
        Ok(())
    }

    /// A register with the operand's value: the program's own if that is intact, or else `scratch`.
    fn operand(&mut self, operand: Operand, scratch: AsmRegister64) -> Emitted<AsmRegister64> {
        match operand {
            Operand::Reg(Reg::PC) => emit!(self.asm; mov(scratch, self.stub.pc)),
            Operand::Reg(reg) if BORROWED.contains(&reg) => {
                emit!(self.asm; mov(scratch, saved(reg)))
            }
            Operand::Reg(reg) if reg.is_general() => return Ok(register(reg)),
            Operand::Const(value) => emit!(self.asm; mov(scratch, value)),
            Operand::Temp(temp) => emit!(self.asm; mov(scratch, temporary(temp))),
            Operand::Module(addr) => {
                emit!(self.asm; mov(scratch, addr.loaded_at(self.stub.bias).0))
            }
            Operand::Reg(_) | Operand::Input(_) => return Err(Unmovable::Instruction),
        }
        Ok(scratch)
    }

    fn operand_into(&mut self, operand: Operand, into: AsmRegister64) -> Emitted {
        let value = self.operand(operand, into)?;
        if value != into {
            emit!(self.asm; mov(into, value));
        }
        Ok(())
    }

    fn address(&mut self, address: Address) -> Emitted {
        let base = self.operand(address.base, rsi)?;
        if base != rsi || address.offset != 0 {
            emit!(self.asm; lea(rsi, base + address.offset));
        }
        Ok(())
    }

    /// Goes to `wild` if the address in `rsi` is known to be unreadable. Frames and modules need no check.
    fn check(&mut self, address: Address, wild: Label) -> Emitted {
        let in_frame = [Reg::RSP, self.stub.cfa.reg]
            .map(Operand::Reg)
            .contains(&address.base);
        if !in_frame && !matches!(address.base, Operand::Module(_)) {
            emit!(self.asm; lea(rax, rsi - 4096); shr(rax, 47));
            self.asm.jump_if(When::ne, wild);
            emit!(self.asm; mov(rax, rsi); shr(rax, 12); movzx(ecx, al); cmp(rax, qword_ptr(rcx * 8 + BAD_PAGES).gs()));
            self.asm.jump_if(When::e, wild);
        }
        Ok(())
    }

    fn compute(&mut self, to: Temp, op: Arithmetic, left: Operand, right: Operand) -> Emitted {
        self.operand_into(left, rax)?;
        self.operand_into(right, rcx)?;
        match op {
            Arithmetic::Add => emit!(self.asm; add(rax, rcx)),
            Arithmetic::Sub => emit!(self.asm; sub(rax, rcx)),
            Arithmetic::Mul => emit!(self.asm; imul_2(rax, rcx)),
            Arithmetic::And => emit!(self.asm; and(rax, rcx)),
            Arithmetic::Or => emit!(self.asm; or(rax, rcx)),
            Arithmetic::Xor => emit!(self.asm; xor(rax, rcx)),
            Arithmetic::ShiftLeft => emit!(self.asm; shl(rax, cl)),
            Arithmetic::ShiftRight => emit!(self.asm; shr(rax, cl)),
            Arithmetic::ShiftRightSigned => emit!(self.asm; sar(rax, cl)),
            Arithmetic::DivUnsigned | Arithmetic::RemUnsigned => {
                let done = self.asm.label();
                // For a divisor of zero this is the result: quotient 0, and the dividend as remainder.
                emit!(self.asm; mov(rdx, rax); xor(eax, eax); test(rcx, rcx));
                self.asm.jump_if(When::e, done);
                emit!(self.asm; xchg(rax, rdx); div(rcx));
                self.asm.bind(done);
            }
        }
        emit!(self.asm; mov(temporary(to), if op == Arithmetic::RemUnsigned { rdx } else { rax }));
        Ok(())
    }

    fn load(&mut self, to: Temp, from: Address, size: u8) -> Emitted {
        let next = self.asm.label();
        let failed = self.later(move |asm| {
            emit!(asm; mov(temporary(to), 0));
            asm.jump(next);
            Ok(())
        });
        self.address(from)?;
        self.check(from, failed)?;
        self.read(rsi + 0, i32::from(size), failed)?;
        emit!(self.asm; mov(temporary(to), rax));
        self.asm.bind(next);
        Ok(())
    }

    /// Reads 1, 2, 4 or 8 bytes into `rax`.
    fn read(&mut self, from: AsmMemoryOperand, size: i32, failed: Label) -> Emitted {
        self.asm.on_fault(failed);
        match size {
            1 => emit!(self.asm; movzx(eax, byte_ptr(from))),
            2 => emit!(self.asm; movzx(eax, word_ptr(from))),
            4 => emit!(self.asm; mov(eax, dword_ptr(from))),
            _ => emit!(self.asm; mov(rax, qword_ptr(from))),
        }
        Ok(())
    }

    /// The ABI has the first word of a thread's block point at itself. Before the loader sets one up, it faults.
    fn thread_pointer(&mut self, to: Temp) -> Emitted {
        let unset = self.asm.label();
        emit!(self.asm; xor(eax, eax));
        self.asm.on_fault(unset);
        emit!(self.asm; mov(rax, qword_ptr(0).fs()));
        self.asm.bind(unset);
        emit!(self.asm; mov(temporary(to), rax));
        Ok(())
    }

    /// Writes the header of a `Value` chunk, and returns the offset of its data from `rdi`.
    fn value_header(&mut self, len: u16) -> Emitted<i32> {
        let header = Header::new(
            ChunkKind::Value,
            0,
            len,
            std::mem::take(&mut self.opens_slot),
        );
        emit!(self.asm; mov(rax, header.0); mov(qword_ptr(rdi + self.lag), rax));
        self.lag += 8 + i32::from(len);
        Ok(self.lag - i32::from(len))
    }

    /// Code that writes an `Unreadable` chunk in place of the next one, and goes to `done`, where the lag has grown
    /// by `size`.
    fn unreadable(&mut self, size: i32, done: Label) -> Label {
        let (lag, bits) = (
            self.lag,
            header_bits(ChunkKind::Unreadable, 0, self.opens_slot),
        );
        self.later(move |asm| {
            header(asm, lag, bits)?;
            emit!(asm; add(rdi, 8 - size));
            asm.jump(done);
            Ok(())
        })
    }

    fn few_bytes(&mut self, from: Address, len: i32) -> Emitted {
        let (done, size, data) = (self.asm.label(), 8 + (len + 7) / 8 * 8, self.lag + 8);
        let failed = self.unreadable(size, done);
        self.address(from)?;
        self.check(from, failed)?;
        header(
            self.asm,
            self.lag,
            header_bits(
                ChunkKind::Memory,
                len as u16,
                std::mem::take(&mut self.opens_slot),
            ),
        )?;
        let mut copied = 0;
        while copied < len {
            // The first piece of each word is stored whole, which pads it with zeros.
            let piece = 1 << (len - copied).min(8).ilog2();
            self.read(rsi + copied, piece, failed)?;
            match (copied % 8, piece) {
                (0, _) => emit!(self.asm; mov(qword_ptr(rdi + data + copied), rax)),
                (_, 2) => emit!(self.asm; mov(word_ptr(rdi + data + copied), ax)),
                _ => emit!(self.asm; mov(byte_ptr(rdi + data + copied), al)),
            }
            copied += piece;
        }
        self.asm.bind(done);
        self.lag += size;
        Ok(())
    }

    /// Runs `each` with every word of the `rdx` bytes at `rsi` in `rax`, and its offset in `rcx`. The last is padded
    /// with zeros. Leaves in `rcx` the length rounded up to words.
    fn for_each_word(
        &mut self,
        from: Address,
        failed: Label,
        each: impl FnOnce(&mut Asm) -> Emitted,
    ) -> Emitted {
        let (test, have_word) = (self.asm.label(), self.asm.label());
        let last_word = self.later(move |asm| {
            emit!(asm; xor(eax, eax); mov(rcx, rdx));
            let byte = asm.label_here();
            emit!(asm; shl(rax, 8); dec(rcx));
            asm.on_fault(failed);
            emit!(asm; mov(al, byte_ptr(rsi + rcx)); test(cl, 7));
            asm.jump_if(When::ne, byte);
            asm.jump(have_word);
            Ok(())
        });
        emit!(self.asm; mov(rcx, rdx); test(rdx, rdx));
        self.asm.jump_if(When::e, test);
        self.check(from, failed)?;
        emit!(self.asm; xor(ecx, ecx));
        let word = self.asm.label_here();
        emit!(self.asm; lea(rax, rcx + 8); cmp(rax, rdx));
        self.asm.jump_if(When::a, last_word);
        self.read(rsi + rcx, 8, failed)?;
        self.asm.bind(have_word);
        each(self.asm)?;
        emit!(self.asm; add(rcx, 8));
        self.asm.bind(test);
        emit!(self.asm; cmp(rcx, rdx));
        self.asm.jump_if(When::b, word);
        Ok(())
    }

    /// Closes a `Memory` chunk whose length is in `rdx`, and in `rcx` rounded up to words.
    fn close_memory(&mut self) -> Emitted {
        let bits = header_bits(ChunkKind::Memory, 0, std::mem::take(&mut self.opens_slot));
        emit!(self.asm;
            or(edx, bits);
            mov(qword_ptr(rdi + self.lag), rsi);
            mov(word_ptr(rdi + self.lag + 6), dx);
            add(rdi, rcx);
        );
        self.lag += 8;
        Ok(())
    }

    fn bytes(&mut self, from: Address, len: Operand, max: u16) -> Emitted {
        let (done, data) = (self.asm.label(), self.lag + 8);
        let failed = self.unreadable(8, done);
        self.operand_into(len, rdx)?;
        emit!(self.asm; mov(eax, u32::from(max)); cmp(rdx, rax); cmova(rdx, rax));
        self.address(from)?;
        self.for_each_word(from, failed, |asm| {
            emit!(asm; mov(qword_ptr(rdi + rcx + data), rax));
            Ok(())
        })?;
        self.close_memory()?;
        self.asm.bind(done);
        Ok(())
    }

    fn string(&mut self, from: Address, max: u16) -> Emitted {
        let (done, ended, lag) = (self.asm.label(), self.asm.label(), self.lag);
        let failed = self.unreadable(8, done);
        let cut = header_bits(ChunkKind::Memory, max, self.opens_slot);
        let long = self.later(move |asm| {
            header(asm, lag, cut)?;
            emit!(asm; add(rdi, 8 + i32::from(max)));
            string_digest(asm, lag)?;
            emit!(asm; add(rdi, 16));
            asm.jump(done);
            Ok(())
        });
        let (word, have_word) = (self.asm.label(), self.asm.label());
        let bytewise = self.later(move |asm| string_word_by_bytes(asm, have_word, failed));
        self.address(from)?;
        self.check(from, failed)?;
        emit!(self.asm; xor(ecx, ecx));
        self.asm.bind(word);
        self.read(rsi + rcx, 8, bytewise)?;
        self.asm.bind(have_word);
        find_nul(self.asm, ended)?;
        emit!(self.asm; mov(qword_ptr(rdi + rcx + lag + 8), rax); add(ecx, 8); cmp(ecx, u32::from(max)));
        self.asm.jump_if(When::b, word);
        self.asm.jump(long);
        self.asm.bind(ended);
        cut_at_nul(self.asm)?;
        emit!(self.asm; mov(qword_ptr(rdi + rcx + lag + 8), rax); lea(edx, rcx + rdx + 1); add(ecx, 8));
        self.close_memory()?;
        self.asm.bind(done);
        Ok(())
    }

    fn digest(&mut self, from: Address, len: Operand) -> Emitted {
        let (done, lag) = (self.asm.label(), self.lag);
        let failed = self.later(move |asm| incomplete(asm, done));
        self.operand_into(len, rdx)?;
        self.address(from)?;
        emit!(self.asm; xor(r8d, r8d); cmp(rdx, MAX_SCAN_BYTES as i32));
        self.asm.jump_if(When::a, failed);
        self.for_each_word(from, failed, hash_step)?;
        self.asm.bind(done);
        digest_chunk(self.asm, lag, std::mem::take(&mut self.opens_slot))?;
        self.lag += 24;
        Ok(())
    }
}

fn condition(comparison: Comparison) -> When {
    match comparison {
        Comparison::Equal => When::e,
        Comparison::NotEqual => When::ne,
        Comparison::Below => When::b,
        Comparison::AboveOrEqual => When::ae,
        Comparison::LessSigned => When::l,
        Comparison::GreaterOrEqualSigned => When::ge,
    }
}

/// Goes to `found` if the word in `rax` has a NUL, with the lowest bit of `rdx` at the top of that byte.
fn find_nul(asm: &mut Asm, found: Label) -> Emitted {
    // (x - ones) & !x, without a third register.
    emit!(asm; mov(rdx, rax); sub(rdx, gs(ONES)); or(rdx, rax); xor(rdx, rax); and(rdx, gs(HIGHS)));
    asm.jump_if(When::ne, found);
    Ok(())
}

/// After `find_nul`: clears what follows the NUL in `rax`, and leaves the NUL's index in `rdx`. Uses `r8`.
fn cut_at_nul(asm: &mut Asm) -> Emitted {
    emit!(asm; lea(r8, rdx - 1); xor(r8, rdx); and(rax, r8); bsf(rdx, rdx); shr(edx, 3));
    Ok(())
}

/// For a word of a string that reaches into unreadable memory: the string may still end before that.
fn string_word_by_bytes(asm: &mut Asm, have_word: Label, failed: Label) -> Emitted {
    let (ended, assemble) = (asm.label(), asm.label());
    emit!(asm; mov(rdx, rcx); xor(eax, eax));
    let search = asm.label_here();
    asm.on_fault(failed);
    emit!(asm; cmp(byte_ptr(rsi + rdx), 0));
    asm.jump_if(When::e, ended);
    emit!(asm; inc(rdx); test(dl, 7));
    asm.jump_if(When::ne, search);
    asm.jump(failed);
    asm.bind(assemble);
    emit!(asm; shl(rax, 8); dec(rdx));
    asm.on_fault(failed);
    emit!(asm; mov(al, byte_ptr(rsi + rdx)));
    asm.bind(ended);
    emit!(asm; cmp(rdx, rcx));
    asm.jump_if(When::a, assemble);
    asm.jump(have_word);
    Ok(())
}

/// Adds the word in `rax` to the hash in `r8`.
fn hash_step(asm: &mut Asm) -> Emitted {
    emit!(asm; xor(r8, rax); imul_2(r8, gs(MULTIPLIER)); rol(r8, DIGEST_ROTATION));
    Ok(())
}

fn incomplete(asm: &mut Asm, done: Label) -> Emitted {
    emit!(asm; mov(rdx, DIGEST_INCOMPLETE); xor(r8d, r8d));
    asm.jump(done);
    Ok(())
}

/// Writes a `Digest` chunk of the length in `rdx` and the hash in `r8`.
fn digest_chunk(asm: &mut Asm, lag: i32, opens_slot: bool) -> Emitted {
    header(asm, lag, header_bits(ChunkKind::Digest, 16, opens_slot))?;
    emit!(asm; mov(qword_ptr(rdi + lag + 8), rdx); mov(qword_ptr(rdi + lag + 16), r8));
    Ok(())
}

/// Writes the `Digest` chunk of the C string at `rsi`.
fn string_digest(asm: &mut Asm, lag: i32) -> Emitted {
    let [have_word, bytewise, ended, failed, done] = [(); 5].map(|()| asm.label());
    emit!(asm; xor(ecx, ecx); xor(r8d, r8d));
    let word = asm.label_here();
    asm.on_fault(bytewise);
    emit!(asm; mov(rax, qword_ptr(rsi + rcx)));
    asm.bind(have_word);
    find_nul(asm, ended)?;
    hash_step(asm)?;
    emit!(asm; add(ecx, 8); cmp(ecx, MAX_SCAN_BYTES as u32));
    asm.jump_if(When::b, word);
    asm.bind(failed);
    incomplete(asm, done)?;
    asm.bind(bytewise);
    string_word_by_bytes(asm, have_word, failed)?;
    asm.bind(ended);
    // The hash waits in the place that it will take in the chunk.
    emit!(asm; mov(qword_ptr(rdi + lag + 16), r8));
    cut_at_nul(asm)?;
    emit!(asm; mov(r8, qword_ptr(rdi + lag + 16)); add(edx, ecx); test(rax, rax));
    asm.jump_if(When::e, done);
    hash_step(asm)?;
    asm.bind(done);
    digest_chunk(asm, lag, false)
}
