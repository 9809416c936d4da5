//! The BPF programs of the kernel's probes.
//!
//! Throughout a program, `R6` points at the arguments, `R7` at the record and `R8` at the task.

use super::maps::{Following, KernelMaps, PID_LIMIT, SharedWords};
use super::record;
use crate::arch::Reg;
use crate::arch::uprobe_state::{self, saved_register_offset};
use crate::attach::engine::bpf::asm::{
    Alu, Asm, Code, Helper, Pointer, Register::*, Relation, Size,
};
use crate::attach::engine::bpf::{NO_WAKE_UP, field_offset, read_kernel};
use crate::kernel::syscalls::NUMBER_LIMIT;
use crate::probe::{
    AddressSpace, KernelCapture, KernelRead, KernelValue, SYSCALL_RESULT, THREAD_NAME_BYTES,
    ThreadTest,
};
use std::io;

// The frame.
const IDS: Pointer = (Fp, -8);
const PROBE: Pointer = (Fp, -16);
const SPARE: Pointer = (Fp, -24);
const NAME: Pointer = (Fp, -24 - THREAD_NAME_BYTES as i32);

/// Holds the left operand of a `KernelValue` at this depth while the right one is worked out.
fn temporary(depth: usize) -> Pointer {
    (Fp, NAME.1 - 8 * (1 + depth as i32))
}

fn record_word(index: usize) -> Pointer {
    (R7, 8 * index as i32)
}

/// Where a program finds the arguments of its event.
#[derive(Clone, Copy)]
enum ArgumentSource {
    Tracepoint {
        count: usize,
    },
    /// `R9` points at the thread's saved registers.
    Syscall {
        returns: bool,
    },
}

pub struct ProgramWriter<'m> {
    maps: &'m KernelMaps,
    /// How many probes there are.
    probes: usize,
    /// Offsets in `task_struct`, and in `struct cred`.
    task_syscall_status: i32,
    task_parent: i32,
    task_credentials: i32,
    credential_fields: Vec<i32>,
}

impl<'m> ProgramWriter<'m> {
    pub fn new(maps: &'m KernelMaps, probes: usize) -> io::Result<ProgramWriter<'m>> {
        let task = |member| field_offset("task_struct", member);
        let status = field_offset("thread_info", uprobe_state::KERNEL_SYSCALL_STATUS_FIELD)?;
        let mut credential_fields = Vec::new();
        for member in record::CREDENTIAL_FIELDS {
            credential_fields.push(field_offset("cred", member)?);
        }
        Ok(ProgramWriter {
            maps,
            probes,
            task_syscall_status: task("thread_info")? + status,
            task_parent: task("real_parent")?,
            task_credentials: task("cred")?,
            credential_fields,
        })
    }

    pub fn tracepoint(&self, probe: usize, count: usize, capture: &KernelCapture) -> Code {
        Asm::program(|a| {
            a.mov(R6, R1);
            self.return_unless_traced(a);
            a.put(PROBE, probe as i32);
            a.helper(Helper::CurrentTask);
            a.mov(R8, R0);
            self.event(a, ArgumentSource::Tracepoint { count }, capture);
        })
    }

    /// The program for `sys_enter`, or with `returns` for `sys_exit`.
    ///
    /// `table` has a word for each call's number. That is 0 if the call is not probed. Otherwise its
    /// low half is the index of the probe, and its high half counts `captures` from 1.
    pub fn syscalls(
        &self,
        returns: bool,
        table: &SharedWords,
        captures: &[&KernelCapture],
    ) -> Code {
        Asm::program(|a| {
            a.mov(R6, R1);
            a.helper(Helper::CurrentTask);
            a.mov(R8, R0);
            a.mov(R1, R0);
            a.helper(Helper::TaskRegisters);
            a.mov(R9, R0);
            a.get(R1, (R9, uprobe_state::SAVED_SYSCALL_NUMBER_OFFSET));
            a.return_if(R1, Relation::AboveOrEqual, NUMBER_LIMIT as i32, 0);
            a.alu(Alu::Lsh, R1, 3);
            a.sole_value(R2, &table.map);
            a.alu(Alu::Add, R2, R1);
            a.get(R1, (R2, 0));
            a.return_if(R1, Relation::Equal, 0, 0);
            a.put(PROBE, R1);

            // The numbers of another convention, such as the 32-bit one, mean other calls.
            a.load(Size::U32, R1, (R8, self.task_syscall_status));
            a.alu(Alu::And, R1, uprobe_state::FOREIGN_SYSCALL_STATUS);
            a.return_if(R1, Relation::NotEqual, 0, 0);

            // Our own calls print the events, and would each make more of them. A pid of 0 is a
            // thread outside our namespace.
            self.return_unless_traced(a);
            a.load(Size::U32, R1, (IDS.0, IDS.1 + 4));
            a.return_if(R1, Relation::Equal, std::process::id() as i32, 0);
            a.return_if(R1, Relation::Equal, 0, 0);

            for (number, capture) in (1..).zip(captures) {
                a.load(Size::U32, R1, (PROBE.0, PROBE.1 + 4));
                a.only_if(R1, Relation::Equal, number, |a| {
                    self.event(a, ArgumentSource::Syscall { returns }, capture);
                    a.ret(0);
                });
            }
        })
    }

    /// For `sched_process_fork`, whose arguments are the parent and the new task.
    pub fn follow_fork(&self, followed: &SharedWords) -> Code {
        Asm::program(|a| {
            a.mov(R6, R1);
            self.maps.namespace.current_ids(a);
            following_entry(a, followed);
            a.load(Size::U8, R7, (R0, 0));
            a.get(R1, (R6, 8));
            self.maps.namespace.ids_of_task(a);
            a.return_if(R0, Relation::Equal, 0, 0);
            following_entry(a, followed);
            a.store(Size::U8, (R0, 0), R7);
        })
    }

    /// For `sched_process_exec`.
    pub fn follow_exec(&self, followed: &SharedWords) -> Code {
        Asm::program(|a| {
            self.maps.namespace.current_ids(a);
            following_entry(a, followed);
            a.load(Size::U8, R1, (R0, 0));
            a.return_if(R1, Relation::NotEqual, Following::AfterExec as i32, 0);
            a.store(Size::U8, (R0, 0), Following::Yes as i32);
        })
    }

    /// Notes the thread's ids, and returns if its process is not part of the target.
    fn return_unless_traced(&self, a: &mut Asm<'_>) {
        self.maps.namespace.current_ids(a);
        a.put(IDS, R0);
        if let Some(followed) = &self.maps.followed {
            following_entry(a, followed);
            a.load(Size::U8, R1, (R0, 0));
            a.return_if(R1, Relation::NotEqual, Following::Yes as i32, 0);
        }
    }

    /// Adds 1 to the probe's count.
    fn count(&self, a: &mut Asm<'_>) {
        a.load(Size::U32, R1, PROBE);
        // This never holds, but the verifier cannot know.
        a.return_if(R1, Relation::AboveOrEqual, self.probes as i32, 0);
        a.alu(Alu::Lsh, R1, 3);
        a.sole_value(R2, &self.maps.counts.map);
        a.alu(Alu::Add, R2, R1);
        a.mov(R1, 1);
        a.atomic_add((R2, 0), R1);
    }

    /// Counts the event, or tests the thread and writes the record.
    fn event(&self, a: &mut Asm<'_>, source: ArgumentSource, capture: &KernelCapture) {
        if capture.only_counts {
            return self.count(a);
        }
        a.address(R1, NAME);
        a.mov(R2, THREAD_NAME_BYTES as i32);
        a.helper(Helper::Comm);
        if let Some(tests) = &capture.only_in {
            return_unless_one_passes(a, tests);
        }
        let arguments = match source {
            ArgumentSource::Tracepoint { count } => count,
            ArgumentSource::Syscall { returns } => SYSCALL_RESULT + usize::from(returns),
        };
        let mut at = record::first_read(arguments, capture);
        let words = at
            + capture
                .reads
                .iter()
                .map(record::words_of_read)
                .sum::<usize>();
        a.map(R1, &self.maps.ring.map);
        a.mov(R2, 8 * words as i32);
        a.mov(R3, 0);
        a.helper(Helper::RingReserve);
        a.only_if(R0, Relation::Equal, 0, |a| {
            a.sole_value(R1, &self.maps.lost.map);
            a.mov(R2, 1);
            a.atomic_add((R1, 0), R2);
            a.ret(0);
        });
        a.mov(R7, R0);
        write_header(a);
        write_arguments(a, source);
        if capture.credentials {
            self.write_credentials(a, record::ARGUMENTS + arguments);
        }
        if capture.stack_frames > 0 {
            write_stack(a, record::stack(arguments, capture), capture.stack_frames);
        }
        for read in &capture.reads {
            write_read(a, read, at);
            at += record::words_of_read(read);
        }
        a.mov(R1, R7);
        a.mov(R2, NO_WAKE_UP);
        a.helper(Helper::RingSubmit);
    }

    fn write_credentials(&self, a: &mut Asm<'_>, at: usize) {
        read_kernel(a, R1, (R8, self.task_parent), 8, SPARE);
        self.maps.namespace.ids_of_task(a);
        a.put(record_word(at), R0);
        read_kernel(a, R9, (R8, self.task_credentials), 8, SPARE);
        for (index, &offset) in self.credential_fields.iter().enumerate() {
            read_kernel(a, R1, (R9, offset), 4, SPARE);
            a.put(record_word(at + 1 + index), R1);
        }
    }
}

/// Turns the ids in `R0` into the address of their process's `Following`.
fn following_entry(a: &mut Asm<'_>, followed: &SharedWords) {
    a.mov(R1, R0);
    a.alu(Alu::Rsh, R1, 32);
    a.alu(Alu::And, R1, PID_LIMIT as i32 - 1);
    a.sole_value(R0, &followed.map);
    a.alu(Alu::Add, R0, R1);
}

fn return_unless_one_passes(a: &mut Asm<'_>, tests: &[ThreadTest]) {
    let passed = a.label();
    for test in tests {
        match test {
            ThreadTest::Pid(pid) => {
                a.load(Size::U32, R1, (IDS.0, IDS.1 + 4));
                a.jump_if(R1, Relation::Equal, *pid, passed);
            }
            ThreadTest::Name(name) => {
                let mut padded = name.clone();
                padded.resize(THREAD_NAME_BYTES, 0);
                let failed = a.label();
                for (offset, word) in (0..).step_by(8).zip(padded.as_chunks().0) {
                    a.get(R1, (NAME.0, NAME.1 + offset));
                    a.constant(R2, u64::from_ne_bytes(*word));
                    a.jump_if(R1, Relation::NotEqual, R2, failed);
                }
                a.jump(passed);
                a.bind(failed);
            }
        }
    }
    a.ret(0);
    a.bind(passed);
}

fn write_header(a: &mut Asm<'_>) {
    a.helper(Helper::Nanos);
    a.put(record_word(record::NANOS), R0);
    a.helper(Helper::Processor);
    a.alu(Alu::Lsh, R0, 32);
    a.load(Size::U32, R1, PROBE);
    a.alu(Alu::Or, R0, R1);
    a.put(record_word(record::PROBE_AND_CPU), R0);
    a.put(record_word(record::TASK), R8);
    let name_end = (NAME.0, NAME.1 + 8);
    for (to, from) in [
        (record::IDS, IDS),
        (record::NAME, NAME),
        (record::NAME + 1, name_end),
    ] {
        a.get(R1, from);
        a.put(record_word(to), R1);
    }
}

fn write_arguments(a: &mut Asm<'_>, source: ArgumentSource) {
    let mut places: Vec<Pointer> = Vec::new();
    match source {
        ArgumentSource::Tracepoint { count } => {
            places.extend((0..count).map(|index| (R6, 8 * index as i32)));
        }
        ArgumentSource::Syscall { returns } => {
            places.extend(Reg::SYSCALL_ARGUMENTS.map(|reg| (R9, saved_register_offset(reg))));
            // The arguments of `sys_exit` are the registers and the result.
            if returns {
                places.push((R6, 8));
            }
        }
    }
    for (index, from) in places.into_iter().enumerate() {
        a.get(R1, from);
        a.put(record_word(record::ARGUMENTS + index), R1);
    }
}

/// Writes the number of bytes or a negative errno at the word `at`, and the frames after it.
fn write_stack(a: &mut Asm<'_>, at: usize, frames: usize) {
    a.mov(R1, R6);
    a.address(R2, record_word(at + 1));
    a.mov(R3, 8 * frames as i32);
    a.mov(R4, 0);
    a.helper(Helper::Stack);
    a.put(record_word(at), R0);
}

/// Makes one read into the part of the record that starts at the word `at`.
fn write_read(a: &mut Asm<'_>, read: &KernelRead, at: usize) {
    let room = record::room_for(read) as i32;
    let result = record_word(at + 1);
    compute(a, &read.address, 0);
    a.put(record_word(at), R0);
    let Some(len) = &read.len else {
        a.mov(R3, R0);
        a.address(R1, record_word(at + record::READ_HEADER_WORDS));
        a.mov(R2, room);
        a.helper(match read.space {
            AddressSpace::Kernel => Helper::ReadKernelString,
            AddressSpace::User => Helper::ReadUserString,
        });
        a.put(result, R0);
        return;
    };
    compute(a, len, 0);
    a.mov(R2, R0);
    a.only_if(R2, Relation::Above, room, |a| a.mov(R2, room));
    a.put(result, R2);
    a.get(R3, record_word(at));
    a.address(R1, record_word(at + record::READ_HEADER_WORDS));
    a.helper(reader(read.space));
    a.only_if(R0, Relation::NotEqual, 0, |a| a.put(result, -1));
}

fn reader(space: AddressSpace) -> Helper {
    match space {
        AddressSpace::Kernel => Helper::ReadKernel,
        AddressSpace::User => Helper::ReadUser,
    }
}

/// Leaves the value in `R0`. Arguments are taken from the record, where the verifier sees them as
/// plain numbers.
fn compute(a: &mut Asm<'_>, value: &KernelValue, depth: usize) {
    match value {
        KernelValue::Const(number) => a.constant(R0, *number),
        KernelValue::Argument(index) => a.get(R0, record_word(record::ARGUMENTS + index)),
        KernelValue::CurrentTask => a.get(R0, record_word(record::TASK)),
        KernelValue::Load(space, address, size) => {
            compute(a, address, depth);
            a.mov(R3, R0);
            a.put(SPARE, 0);
            a.address(R1, SPARE);
            a.mov(R2, i32::from(*size));
            a.helper(reader(*space));
            a.get(R0, SPARE);
        }
        KernelValue::Compute(op, left, right) => {
            compute(a, left, depth);
            a.put(temporary(depth), R0);
            compute(a, right, depth + 1);
            a.mov(R1, R0);
            a.get(R0, temporary(depth));
            let op = Alu::from(*op);
            a.alu(op, R0, R1);
        }
    }
}
