//! Pieces of BPF that read the kernel's memory, and find a thread's ids as we know them.

use super::asm::{Alu, Asm, Helper, Pointer, Register, Register::*, Relation, Size};
use super::layout::KernelLayout;
use super::sys::{BpfMap, BpfProgram, Hook, MapKind, MappedWords};
use std::io;
use std::sync::atomic::Ordering::SeqCst;

/// A task has a `struct upid` for each pid namespace around it: a number, and the namespace.
const UPID_BYTES: i32 = 16;
const UPID_NAMESPACE: i32 = 8;

const SPARE: Pointer = (Fp, -8);

/// Reads 4 or 8 bytes of the kernel's memory, by way of the word at `spare`. What cannot be read is
/// 0.
pub fn read_kernel(a: &mut Asm<'_>, to: Register, from: Pointer, bytes: i32, spare: Pointer) {
    a.address(R3, from);
    a.address(R1, spare);
    a.mov(R2, bytes);
    a.helper(Helper::ReadKernel);
    a.load(if bytes == 4 { Size::U32 } else { Size::U64 }, to, spare);
}

/// Our own pid namespace. A thread's ids are one word: its process's id above its own.
#[derive(Clone, Copy)]
pub struct PidNamespace {
    layout: KernelLayout,
    /// Its depth, and its address in the kernel.
    level: i32,
    address: u64,
}

impl PidNamespace {
    /// Asks the kernel, with a program that runs once.
    pub fn find(layout: KernelLayout) -> io::Result<PidNamespace> {
        const ANSWER_BYTES: usize = 16;
        let answer = BpfMap::new(MapKind::Array, 4, ANSWER_BYTES, 1)?;
        let code = Asm::program(|a| {
            a.helper(Helper::CurrentTask);
            read_kernel(a, R6, (R0, layout.task_pid), 8, SPARE);
            read_kernel(a, R7, (R6, layout.pid_level), 4, SPARE);
            a.mov(R1, R7);
            a.alu(Alu::Mul, R1, UPID_BYTES);
            a.alu(Alu::Add, R6, R1);
            read_kernel(a, R6, (R6, layout.pid_numbers + UPID_NAMESPACE), 8, SPARE);
            a.sole_value(R1, &answer);
            a.put((R1, 0), R7);
            a.put((R1, 8), R6);
        });
        BpfProgram::load(Hook::Tracepoint, &code)?.run(&[])?;
        let words = MappedWords::writable(&answer, ANSWER_BYTES)?;
        Ok(PidNamespace {
            layout,
            level: words[0].load(SeqCst) as i32,
            address: words[1].load(SeqCst),
        })
    }

    /// Leaves the ids of the current task in `R0`, or 0 if it is outside the namespace.
    pub fn current_ids(self, a: &mut Asm<'_>) {
        if self.level == 0 {
            a.helper(Helper::PidTgid);
            return;
        }
        a.helper(Helper::CurrentTask);
        a.mov(R1, R0);
        self.ids_of_task(a);
    }

    /// Leaves the ids of the task at `R1` in `R0`, or 0 if it is outside the namespace.
    pub fn ids_of_task(self, a: &mut Asm<'_>) {
        let PidNamespace {
            layout,
            level,
            address,
        } = self;
        let upid = layout.pid_numbers + level * UPID_BYTES;
        let function = a.function("ids_of_task", move |a| {
            a.mov(R6, R1);
            read_kernel(a, R7, (R6, layout.task_pid), 8, SPARE);
            read_kernel(a, R8, (R7, layout.pid_level), 4, SPARE);
            a.return_if(R8, Relation::LessSigned, level, 0);
            read_kernel(a, R8, (R7, upid + UPID_NAMESPACE), 8, SPARE);
            a.constant(R1, address);
            a.return_if(R8, Relation::NotEqual, R1, 0);
            read_kernel(a, R8, (R7, upid), 4, SPARE);
            read_kernel(a, R6, (R6, layout.task_group_leader), 8, SPARE);
            read_kernel(a, R6, (R6, layout.task_pid), 8, SPARE);
            read_kernel(a, R6, (R6, upid), 4, SPARE);
            a.alu(Alu::Lsh, R6, 32);
            a.alu(Alu::Or, R6, R8);
            a.ret(R6);
        });
        a.call(function);
    }
}
