//! The programs that report what becomes of the processes that we follow.
//!
//! Those at the kernel's tracepoints work the same whether or not we could seize a process, and
//! stop nobody. One more lets the holder report what only ptrace can see.

use super::common::{
    MAX_STACK_BODY_BYTES, STACK_RECORD, add_followed, look_up_followed, pid_in, send_from_stack,
    send_with_name, stack_record,
};
use crate::arch::Reg;
use crate::arch::uprobe_state::saved_register_offset;
use crate::attach::engine::bpf::asm::{Alu, Asm, Helper, Pointer, Register::*, Relation, Size};
use crate::attach::engine::bpf::read_kernel;
use crate::attach::engine::bpf::{BpfProgram, Hook};
use crate::attach::engine::uprobe::channel::{Channel, FollowEntry};
use crate::attach::engine::uprobe::record::{RecordKind, ThreadIds, header};
use std::io;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};

const SPARE: Pointer = (Fp, STACK_RECORD - 8);

/// Starts the reports of forks, execs, exits and signals. They last until the results are closed.
pub fn attach_tracepoints(channel: &Channel, follow_children: bool) -> io::Result<Vec<OwnedFd>> {
    let programs = [
        (
            c"sched_process_fork",
            Asm::program(|a| fork(a, channel, follow_children)),
        ),
        (c"sched_process_exec", Asm::program(|a| exec(a, channel))),
        (c"sched_process_exit", Asm::program(|a| exit(a, channel))),
        (c"signal_deliver", Asm::program(|a| signal(a, channel))),
    ];
    programs
        .iter()
        .map(|(name, code)| BpfProgram::load(Hook::Tracepoint, code)?.attach(name))
        .collect()
}

/// Lets a process of ours put a record into the ring, which only a program in the kernel can do.
pub struct Reporter(BpfProgram);

impl Reporter {
    pub fn load(channel: &Channel) -> io::Result<Reporter> {
        let code = Asm::program(|a| {
            a.mov(R6, R1);
            for (index, field) in (0..).zip([header::KIND, header::IDS, header::DETAIL]) {
                a.get(R1, argument(index));
                a.put(stack_record(field), R1);
            }
            send_from_stack(a, channel, 0);
        });
        BpfProgram::load(Hook::Tracepoint, &code).map(Reporter)
    }

    pub fn report(&self, kind: RecordKind, ids: ThreadIds, detail: u64) -> io::Result<()> {
        self.0.run(&[kind as u64, ids.to_word(), detail])
    }
}

impl AsFd for Reporter {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}

/// One of the tracepoint's arguments, whose address is in `R6`.
fn argument(index: i32) -> Pointer {
    (R6, 8 * index)
}

/// Returns unless the current process is followed. Begins a record on the stack, and leaves the
/// address of the tracepoint's arguments in `R6` and that of the process's `FollowEntry` in `R7`.
fn enter<'a>(a: &mut Asm<'a>, channel: &'a Channel) {
    a.mov(R6, R1);
    channel.namespace.current_ids(a);
    a.put(stack_record(header::IDS), R0);
    look_up_followed(a, channel, stack_record(header::IDS));
    a.return_if(R0, Relation::Equal, 0, 0);
    a.mov(R7, R0);
    a.put(stack_record(header::DETAIL), 0);
}

/// Runs in the parent, before the new task can run. The arguments are the parent and that task.
fn fork<'a>(a: &mut Asm<'a>, channel: &'a Channel, follow_children: bool) {
    enter(a, channel);
    a.get(R1, argument(1));
    channel.namespace.ids_of_task(a);
    a.put(stack_record(header::DETAIL), R0);
    a.load(Size::U32, R1, pid_in(stack_record(header::IDS)));
    a.alu(Alu::Rsh, R0, 32);
    // A new thread has its parent's pid, and a new process has another.
    a.only_if(R0, Relation::NotEqual, R1, |a| {
        if !follow_children {
            a.ret(0);
            return;
        }
        // The child is held if its parent is, and has no links yet.
        a.load(Size::U32, R1, (R7, FollowEntry::HELD_OFFSET));
        a.alu(Alu::Lsh, R1, 8 * FollowEntry::HELD_OFFSET);
        a.put(SPARE, R1);
        add_followed(a, channel, stack_record(header::DETAIL), SPARE);
    });
    send_with_name(a, channel, RecordKind::Spawn);
}

/// Runs when the new program is mapped, just before ptrace's stop for the exec.
fn exec<'a>(a: &mut Asm<'a>, channel: &'a Channel) {
    enter(a, channel);
    a.store(Size::U32, (R7, FollowEntry::GENERATION_OFFSET), 0);
    send_with_name(a, channel, RecordKind::Exec);
}

/// The first argument is the task.
fn exit<'a>(a: &mut Asm<'a>, channel: &'a Channel) {
    enter(a, channel);
    a.get(R1, argument(0));
    read_kernel(a, R1, (R1, channel.layout.task_exit_code), 4, SPARE);
    a.put(stack_record(header::DETAIL), R1);
    a.put(stack_record(header::KIND), RecordKind::Exit as i32);
    send_from_stack(a, channel, 0);
}

/// The arguments are the number, the `siginfo_t` and the action, whose first word is the handler.
///
/// Handled signals are left out, since we could not tell when their handlers return. So is SIGKILL,
/// which the kernel also reports for each thread of a process that exits.
fn signal<'a>(a: &mut Asm<'a>, channel: &'a Channel) {
    const SIGINFO_CODE: i32 = 8;
    const SIGINFO_ADDRESS: i32 = 16;
    enter(a, channel);
    a.get(R1, argument(0));
    a.return_if(R1, Relation::Equal, libc::SIGKILL, 0);
    a.put(stack_record(header::DETAIL), R1);
    a.get(R1, argument(2));
    read_kernel(a, R1, (R1, 0), 8, SPARE);
    a.return_if(R1, Relation::Above, libc::SIG_IGN as i32, 0);

    a.helper(Helper::CurrentTask);
    a.mov(R1, R0);
    a.helper(Helper::TaskRegisters);
    a.get(R1, (R0, saved_register_offset(Reg::PC)));
    a.put(stack_record(header::END), R1);
    a.get(R6, argument(1));
    read_kernel(a, R1, (R6, SIGINFO_CODE), 4, SPARE);
    a.put(stack_record(header::END + 8), R1);
    read_kernel(a, R1, (R6, SIGINFO_ADDRESS), 8, SPARE);
    a.put(stack_record(header::END + 16), R1);
    a.put(stack_record(header::KIND), RecordKind::Signal as i32);
    send_from_stack(a, channel, MAX_STACK_BODY_BYTES);
}
