//! The programs at the kernel's tracepoints, which report what becomes of the processes that we follow.
//!
//! They work the same whether or not we could seize a process, and stop nobody.

use super::bpf::asm::{Alu, Asm, Helper, Place, Register::*, Size, When};
use super::bpf::{Hook, Program};
use super::channel::{Channel, Following, Kind, RING_BYTES, WAKING, header, read_kernel};
use std::{io, mem::offset_of, os::fd::OwnedFd};

pub const NAME_BYTES: i32 = 16;
const RECORD: i32 = -header::END - 24;
const SPARE: Place = (Fp, RECORD - 8);

/// The reports last until the results are closed.
pub fn attach(channel: &Channel, follow_children: bool) -> io::Result<Vec<OwnedFd>> {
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
        .map(|(name, code)| Program::load(Hook::Tracepoint, code)?.attach(name))
        .collect()
}

/// A field of the record that is built on the stack.
pub fn field(offset: i32) -> Place {
    (Fp, RECORD + offset)
}

/// Returns unless the current process is followed. Leaves the tracepoint's arguments in `R6` and its entry in `R7`.
fn enter<'a>(a: &mut Asm<'a>, channel: &'a Channel) {
    a.mov(R6, R1);
    channel.current_ids(a);
    a.put(field(header::IDS), R0);
    channel.look_up(a, field(header::IDS));
    a.unless(R0, When::NotEqual, 0, |a| a.finish(0));
    a.mov(R7, R0);
    a.put(field(header::DETAIL), 0);
}

pub fn send_with_name<'a>(a: &mut Asm<'a>, channel: &'a Channel, kind: Kind) {
    a.address(R1, field(header::END));
    a.mov(R2, NAME_BYTES);
    a.helper(Helper::Comm);
    send(a, channel, kind, NAME_BYTES);
}

fn send<'a>(a: &mut Asm<'a>, channel: &'a Channel, kind: Kind, extra_bytes: i32) {
    a.put(field(header::KIND), kind as i32);
    a.address(R1, field(0));
    [
        (R2, header::END + extra_bytes),
        (R3, 0),
        (R4, RING_BYTES),
        (R5, WAKING),
    ]
    .into_iter()
    .for_each(|(to, value)| a.mov(to, value));
    let send = channel.send_function(a);
    a.call(send);
}

/// Runs in the parent, before the new task can. Its second argument is that task.
fn fork<'a>(a: &mut Asm<'a>, channel: &'a Channel, follow_children: bool) {
    enter(a, channel);
    a.get(R1, (R6, 8));
    let ids = channel.ids_function(a);
    a.call(ids);
    a.put(field(header::DETAIL), R0);
    a.load(Size::U32, R1, field(header::IDS + 4));
    a.alu(Alu::Rsh, R0, 32);
    a.unless(R0, When::Equal, R1, |a| {
        if !follow_children {
            return a.finish(0);
        }
        a.load(Size::U32, R1, (R7, Following::HELD));
        a.alu(Alu::Lsh, R1, 8 * Following::HELD);
        a.put(SPARE, R1);
        a.map(R1, &channel.followed);
        a.address(R2, field(header::DETAIL + 4));
        a.address(R3, SPARE);
        a.mov(R4, 0);
        a.helper(Helper::MapUpdate);
    });
    send_with_name(a, channel, Kind::Spawn);
}

/// Runs when the new program is mapped, just before ptrace's stop for the exec.
fn exec<'a>(a: &mut Asm<'a>, channel: &'a Channel) {
    enter(a, channel);
    a.store(Size::U32, (R7, Following::GENERATION), 0);
    send_with_name(a, channel, Kind::Exec);
}

fn exit<'a>(a: &mut Asm<'a>, channel: &'a Channel) {
    enter(a, channel);
    a.get(R1, (R6, 0));
    read_kernel(a, R1, (R1, channel.layout.exit_code), 4, SPARE);
    a.put(field(header::DETAIL), R1);
    send(a, channel, Kind::Exit, 0);
}

/// Its arguments are the number, the `siginfo_t` and the action, whose first word is the handler.
///
/// Handled signals are left out, since we could not tell when their handlers return. So is SIGKILL, which the kernel
/// also reports for each thread of a process that exits.
fn signal<'a>(a: &mut Asm<'a>, channel: &'a Channel) {
    const CODE: i32 = 8;
    const ADDRESS: i32 = 16;
    enter(a, channel);
    a.get(R1, (R6, 0));
    a.unless(R1, When::NotEqual, libc::SIGKILL, |a| a.finish(0));
    a.put(field(header::DETAIL), R1);
    a.get(R1, (R6, 16));
    read_kernel(a, R1, (R1, 0), 8, SPARE);
    a.unless(R1, When::BelowOrEqual, libc::SIG_IGN as i32, |a| {
        a.finish(0)
    });
    a.helper(Helper::CurrentTask);
    a.mov(R1, R0);
    a.helper(Helper::TaskRegisters);
    a.get(R1, (R0, offset_of!(libc::user_regs_struct, rip) as i32));
    a.put(field(header::END), R1);
    a.get(R6, (R6, 8));
    for (word, offset, bytes) in [(1, CODE, 4), (2, ADDRESS, 8)] {
        read_kernel(a, R1, (R6, offset), bytes, SPARE);
        a.put(field(header::END + 8 * word), R1);
    }
    send(a, channel, Kind::Signal, 24);
}
