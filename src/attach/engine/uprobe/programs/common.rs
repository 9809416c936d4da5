//! Pieces of BPF that several programs use: finding a thread's ids, and sending a record.

use crate::attach::engine::bpf::asm::{Alu, Asm, Helper, Pointer, Register, Register::*, Relation};

use crate::attach::engine::bpf::{Ring, WAKE_UP};
use crate::attach::engine::uprobe::channel::{Channel, ControlWord, RING_BYTES};
use crate::attach::engine::uprobe::record::{NAME_BYTES, RecordKind, ThreadIds, header};

/// The longest body of a record that is built on the stack, which is that of a signal.
pub const MAX_STACK_BODY_BYTES: i32 = 24;
/// Such a record lies at the top of the main function's frame, from this offset up.
pub const STACK_RECORD: i32 = -header::END - MAX_STACK_BODY_BYTES;

/// Where a control word is. It is reached through `base`, which is overwritten.
pub fn control_word(
    a: &mut Asm<'_>,
    channel: &Channel,
    word: ControlWord,
    base: Register,
) -> Pointer {
    a.sole_value(base, &channel.control);
    (base, 8 * word as i32)
}

pub fn load_control_word(a: &mut Asm<'_>, channel: &Channel, word: ControlWord, to: Register) {
    let pointer = control_word(a, channel, word, to);
    a.get(to, pointer);
}

/// The process's half of the `ThreadIds` at `ids`.
pub fn pid_in((base, offset): Pointer) -> Pointer {
    (base, offset + ThreadIds::PID_OFFSET)
}

/// Leaves in `R0` the address of the `FollowEntry` of the process whose ids are at `ids`, or null.
pub fn look_up_followed(a: &mut Asm<'_>, channel: &Channel, ids: Pointer) {
    a.map(R1, &channel.followed);
    a.address(R2, pid_in(ids));
    a.helper(Helper::MapLookup);
}

/// Follows the process whose ids are at `ids`, with the `FollowEntry` at `entry`.
pub fn add_followed(a: &mut Asm<'_>, channel: &Channel, ids: Pointer, entry: Pointer) {
    a.map(R1, &channel.followed);
    a.address(R2, pid_in(ids));
    a.address(R3, entry);
    a.mov(R4, 0);
    a.helper(Helper::MapUpdate);
}

#[derive(Clone, Copy)]
pub enum RingQuery {
    /// The bytes that have been produced and not consumed.
    Fill = 0,
    Consumed = 2,
    Produced = 3,
}

/// Leaves the answer in `R0`.
pub fn query_ring(a: &mut Asm<'_>, ring: &Ring, what: RingQuery) {
    a.map(R1, &ring.map);
    a.mov(R2, what as i32);
    a.helper(Helper::RingQuery);
}

/// A field of the record that is built on the stack.
pub fn stack_record(offset: i32) -> Pointer {
    (Fp, STACK_RECORD + offset)
}

/// Puts the current thread's name into the body of the record on the stack.
pub fn put_name(a: &mut Asm<'_>) {
    a.address(R1, stack_record(header::END));
    a.mov(R2, NAME_BYTES);
    a.helper(Helper::Comm);
}

/// Sends the record on the stack, with the current thread's name as its body.
pub fn send_with_name<'a>(a: &mut Asm<'a>, channel: &'a Channel, kind: RecordKind) {
    put_name(a);
    a.put(stack_record(header::KIND), kind as i32);
    send_from_stack(a, channel, NAME_BYTES);
}

/// Sends the record on the stack if there is any room at all, and wakes the reader.
pub fn send_from_stack<'a>(a: &mut Asm<'a>, channel: &'a Channel, body_bytes: i32) {
    a.address(R1, stack_record(0));
    a.mov(R2, header::END + body_bytes);
    a.mov(R3, 0);
    a.mov(R4, RING_BYTES);
    a.mov(R5, WAKE_UP);
    send(a, channel);
}

/// Stamps and sends the record of `R2` bytes at `R1`, with the flags in `R5`. If the ring is fuller
/// than `R4`, it counts the record's `R3` hits as lost instead.
pub fn send<'a>(a: &mut Asm<'a>, channel: &'a Channel) {
    const FLAGS: Pointer = (Fp, -8);
    let function = a.function("send", move |a| {
        let stamp = a.label();
        let dropped = a.label();
        let ids = (R6, header::IDS);
        for (to, from) in [(R6, R1), (R7, R2), (R8, R3), (R9, R4)] {
            a.mov(to, from);
        }
        a.put(FLAGS, R5);
        query_ring(a, &channel.ring, RingQuery::Fill);
        a.jump_if(R0, Relation::Above, R9, dropped);

        // The thread's earlier losses move into the record, and are lost again if it is.
        a.put((R6, header::LOST), 0);
        load_control_word(a, channel, ControlWord::AnyLost, R1);
        a.jump_if(R1, Relation::Equal, 0, stamp);
        on_lost_count(a, channel, Helper::MapLookup, ids);
        a.jump_if(R0, Relation::Equal, 0, stamp);
        a.get(R1, (R0, 0));
        a.put((R6, header::LOST), R1);
        a.alu(Alu::Add, R8, R1);
        on_lost_count(a, channel, Helper::MapDelete, ids);

        a.bind(stamp);
        a.helper(Helper::Nanos);
        a.put((R6, header::NANOS), R0);
        a.map(R1, &channel.ring.map);
        a.mov(R2, R6);
        a.mov(R3, R7);
        a.get(R4, FLAGS);
        a.helper(Helper::RingOutput);
        a.return_if(R0, Relation::Equal, 0, 0);

        a.bind(dropped);
        a.get(R1, ids);
        a.mov(R2, R8);
        count_lost(a, channel);
        a.ret(0);
    });
    a.call(function);
}

/// Counts `R2` lost hits for the thread whose ids are `R1`.
pub fn count_lost<'a>(a: &mut Asm<'a>, channel: &'a Channel) {
    const IDS: Pointer = (Fp, -8);
    const COUNT: Pointer = (Fp, -16);
    let function = a.function("count_lost", move |a| {
        a.put(IDS, R1);
        a.put(COUNT, R2);
        a.mov(R6, R2);
        let any_lost = control_word(a, channel, ControlWord::AnyLost, R1);
        a.put(any_lost, 1);
        on_lost_count(a, channel, Helper::MapLookup, IDS);
        a.only_if(R0, Relation::NotEqual, 0, |a| {
            a.atomic_add((R0, 0), R6);
            a.ret(0);
        });
        a.address(R3, COUNT);
        a.mov(R4, 0);
        on_lost_count(a, channel, Helper::MapUpdate, IDS);
        a.only_if(R0, Relation::NotEqual, 0, |a| {
            let elsewhere = control_word(a, channel, ControlWord::LostElsewhere, R1);
            a.atomic_add(elsewhere, R6);
        });
        a.ret(0);
    });
    a.call(function);
}

/// Calls one of the helpers for maps on a thread's count of lost hits.
fn on_lost_count(a: &mut Asm<'_>, channel: &Channel, helper: Helper, ids: Pointer) {
    a.map(R1, &channel.lost);
    a.address(R2, ids);
    a.helper(helper);
}

/// Reads a byte, from the address stored at `addr`, as if it were another task's, and leaves 0 in
/// `R0` if that works. It is done for its side effects: it waits for the lock on the process's
/// mappings, and passes a point where even a kernel without preemption reschedules.
pub fn reschedule(a: &mut Asm<'_>, addr: Pointer, spare: Pointer) {
    a.helper(Helper::CurrentTask);
    a.mov(R4, R0);
    a.address(R1, spare);
    a.mov(R2, 1);
    a.get(R3, addr);
    a.mov(R5, 0);
    a.helper(Helper::CopyFromTask);
}
