//! The program that runs at each trap. It filters, has the interpreter fill a record, sends that,
//! and may wait.
//!
//! BPF cannot sleep at will, and stopping a thread with a signal would leave it stopped if we died.
//! So a thread that must wait for the reader spins, lets others run at each iteration, and gives up
//! after `SPIN_NANOS`. If the holder has seized it, it spins only until the holder has asked ptrace
//! for a stop. That stop then comes on the way out of the trap, and never in a system call.
//!
//! In the main function, `R9` points at the thread's registers, and `R6` at the scratch area.

use super::common::{
    RingQuery, STACK_RECORD, add_followed, control_word, count_lost, load_control_word,
    look_up_followed, put_name, query_ring, reschedule, send, send_with_name, stack_record,
};
use super::interpreter::{self, cell_at};
use crate::arch::Reg;
use crate::arch::uprobe_state::saved_register_offset;
use crate::attach::engine::bpf::asm::{Alu, Asm, Helper, Pointer, Register::*, Relation, Size};
use crate::attach::engine::bpf::{BpfMap, BpfProgram, Hook, MapKind, NO_WAKE_UP, Ring, WAKE_UP};
use crate::attach::engine::uprobe::bytecode::Bytecode;
use crate::attach::engine::uprobe::channel::{Channel, ControlWord, FollowEntry, RING_BYTES};
use crate::attach::engine::uprobe::record::{RecordKind, header};
use crate::attach::engine::uprobe::scratch::{self, cell};
use std::io;

/// How long a thread spins for the reader. It is the holder's limit for a running service too.
const SPIN_NANOS: i32 = 2_000_000_000;
/// One BPF loop runs out of iterations in about half a second, so it takes several to last that
/// long.
const SPIN_LOOPS: usize = 8;
/// Beyond this fill a thread waits, until the ring is down to `RESUME_FILL`.
const WAIT_FILL: i32 = RING_BYTES / 2;
const RESUME_FILL: i32 = RING_BYTES / 4;
/// Beyond this fill hits are dropped. The rest of the ring is kept for the other records.
const DROP_FILL: i32 = RING_BYTES / 16 * 15;

// The main function's frame, below the record that may be built on the stack.

const IDS: Pointer = (Fp, STACK_RECORD - 8);
const COOKIE: Pointer = (Fp, STACK_RECORD - 16);
const IS_HELD: Pointer = (Fp, STACK_RECORD - 24);
const SENT_KIND: Pointer = (Fp, STACK_RECORD - 32);
/// What the iterations of a loop share: a word that each loop uses in its own way, and then the two
/// words whose offsets follow.
const LOOP_CONTEXT: Pointer = (Fp, STACK_RECORD - 56);
const CONTEXT_STACK_POINTER: i32 = 8;
const CONTEXT_DEADLINE: i32 = 16;
/// The two words of a request to the holder.
const HOLD_REQUEST: Pointer = (Fp, STACK_RECORD - 72);

/// Whose hits count.
#[derive(Clone, Copy)]
pub enum Audience<'a> {
    /// The processes that we follow, each through links of its own.
    Followed,
    /// Any process but ours, or with `names` those whose name is a key of that map. They never wait
    /// for us.
    Everyone { names: Option<&'a BpfMap> },
}

/// What a trap's link hands to the program: the generation of the process for which the link was
/// made, and the offset of the trap's code.
pub fn cookie(generation: u32, code_offset: u32) -> u64 {
    u64::from(generation) << 32 | u64::from(code_offset)
}

pub struct HitProgram<'a> {
    pub channel: &'a Channel,
    pub audience: Audience<'a>,
    /// The number that its records carry.
    pub probe_set: u32,
    pub bytecode: &'a Bytecode,
}

fn beyond((base, start): Pointer, offset: i32) -> Pointer {
    (base, start + offset)
}

impl<'a> HitProgram<'a> {
    pub fn load(&self) -> io::Result<BpfProgram> {
        let bytes = self.bytecode.bytes();
        let code = BpfMap::new(MapKind::Array, 4, bytes.len(), 1)?;
        code.insert(&[0; 4], bytes)?;
        let main = Asm::program(|a| self.main(a, &code));
        BpfProgram::load(Hook::Uprobe, &main)
    }

    fn main(&'a self, a: &mut Asm<'a>, code: &'a BpfMap) {
        a.mov(R9, R1);
        a.helper(Helper::Cookie);
        a.put(COOKIE, R0);
        load_control_word(a, self.channel, ControlWord::Stopped, R1);
        a.return_if(R1, Relation::NotEqual, 0, 0);
        self.channel.namespace.current_ids(a);
        a.put(IDS, R0);
        match self.audience {
            Audience::Followed => self.admit_followed(a),
            Audience::Everyone { names } => self.admit_anyone(a, names),
        }
        a.get(R1, (R9, saved_register_offset(Reg::STACK_POINTER)));
        a.put(beyond(LOOP_CONTEXT, CONTEXT_STACK_POINTER), R1);
        self.claim_scratch(a);
        self.interpret(a, code);
        self.send_hits(a);
        if matches!(self.audience, Audience::Followed) {
            self.wait_for_reader(a);
        }
    }

    /// Returns unless the process is followed, and this link was made for what it runs now.
    fn admit_followed(&self, a: &mut Asm<'a>) {
        look_up_followed(a, self.channel, IDS);
        a.return_if(R0, Relation::Equal, 0, 0);
        a.load(Size::U32, R1, (R0, FollowEntry::GENERATION_OFFSET));
        a.load(Size::U32, R2, beyond(COOKIE, 4));
        a.return_if(R1, Relation::NotEqual, R2, 0);
        a.load(Size::U32, R1, (R0, FollowEntry::HELD_OFFSET));
        a.put(IS_HELD, R1);
    }

    /// Returns for a process that is outside our pid namespace, is ours, or has another name. The
    /// thread's ids are in `R0`.
    fn admit_anyone(&self, a: &mut Asm<'a>, names: Option<&BpfMap>) {
        a.alu(Alu::Rsh, R0, 32);
        a.return_if(R0, Relation::Equal, 0, 0);
        a.return_if(R0, Relation::Equal, nix::unistd::getpid().as_raw(), 0);
        if let Some(names) = names {
            put_name(a);
            a.map(R1, names);
            a.address(R2, stack_record(header::END));
            a.helper(Helper::MapLookup);
            a.return_if(R0, Relation::Equal, 0, 0);
        }
        look_up_followed(a, self.channel, IDS);
        a.only_if(R0, Relation::Equal, 0, |a| {
            let zero = stack_record(header::DETAIL);
            a.get(R1, IDS);
            a.put(stack_record(header::IDS), R1);
            a.put(zero, 0);
            // Sent first, so that no other thread's hit can overtake it.
            send_with_name(a, self.channel, RecordKind::Found);
            add_followed(a, self.channel, IDS, zero);
        });
    }

    /// Locks a free scratch area, and points `R6` at it. A program that may sleep may also be
    /// preempted, so an area for each processor would not do.
    fn claim_scratch(&'a self, a: &mut Asm<'a>) {
        const INDEX: Pointer = (Fp, -8);
        let channel = self.channel;
        let try_area = a.function("try_area", move |a| {
            a.mov(R6, R2);
            a.mov(R7, R1);
            // Each processor starts at an area of its own, so the first try mostly succeeds.
            a.helper(Helper::Processor);
            a.alu(Alu::Add, R0, R7);
            a.alu(Alu::And, R0, channel.scratch_areas - 1);
            a.mov(R8, R0);
            a.put(INDEX, R0);
            look_up_scratch(a, channel, INDEX);
            a.return_if(R0, Relation::Equal, 0, 1);
            a.mov(R1, 1);
            a.atomic_swap((R0, scratch::LOCK), R1);
            a.only_if(R1, Relation::Equal, 0, |a| {
                a.put((R6, 0), R8);
                a.ret(1);
            });
            a.return_if(R7, Relation::Below, channel.scratch_areas, 0);
            end_iteration_by_rescheduling(a);
        });
        a.put(LOOP_CONTEXT, -1);
        a.repeat(try_area, LOOP_CONTEXT);
        look_up_scratch(a, channel, LOOP_CONTEXT);
        a.only_if(R0, Relation::Equal, 0, |a| self.lose_hit(a));
        a.mov(R6, R0);
    }

    /// Counts one lost hit, and returns.
    fn lose_hit(&'a self, a: &mut Asm<'a>) {
        a.get(R1, IDS);
        a.mov(R2, 1);
        count_lost(a, self.channel);
        a.ret(0);
    }

    fn interpret(&'a self, a: &mut Asm<'a>, code: &'a BpfMap) {
        for number in 0..=Reg::PC.0 {
            a.get(R1, (R9, saved_register_offset(Reg(number))));
            a.put(cell_at(number as u8), R1);
        }
        for cell in [
            cell::CURSOR,
            cell::HITS,
            cell::RECORD_KIND,
            cell::HALTED,
            cell::HASHED,
            cell::HASH,
        ] {
            a.put(cell_at(cell), 0);
        }
        a.load(Size::U32, R1, COOKIE);
        a.put(cell_at(cell::NEXT), R1);
        a.put(LOOP_CONTEXT, R6);
        let step = interpreter::step_function(a, self.channel, self.bytecode, code);
        a.repeat(step, LOOP_CONTEXT);
    }

    /// Sends the record in the scratch area, and unlocks that area.
    fn send_hits(&'a self, a: &mut Asm<'a>) {
        let record = |offset| (R6, scratch::RECORD + offset);
        let unfinished = a.label();
        let sent = a.label();
        a.get(R1, cell_at(cell::HALTED));
        a.jump_if(R1, Relation::Equal, 0, unfinished);
        a.get(R1, IDS);
        a.put(record(header::IDS), R1);
        a.get(R1, cell_at(cell::BIAS));
        a.put(record(header::DETAIL), R1);

        a.store(Size::U32, record(header::KIND + 4), self.probe_set as i32);
        a.mov(R4, DROP_FILL);
        a.mov(R5, NO_WAKE_UP);
        a.get(R1, cell_at(cell::RECORD_KIND));
        a.store(Size::U32, record(header::KIND), R1);
        a.put(SENT_KIND, R1);
        a.only_if(R1, Relation::NotEqual, RecordKind::Hits as i32, |a| {
            a.mov(R4, RING_BYTES);
            a.mov(R5, WAKE_UP);
        });
        a.get(R2, cell_at(cell::CURSOR));
        a.jump_if(R2, Relation::Above, scratch::MAX_HITS_BYTES, unfinished);
        a.alu(Alu::Add, R2, header::END);
        a.get(R3, cell_at(cell::HITS));
        a.address(R1, record(0));
        send(a, self.channel);
        a.jump(sent);

        a.bind(unfinished);
        a.put((R6, scratch::LOCK), 0);
        self.lose_hit(a);

        a.bind(sent);
        a.put((R6, scratch::LOCK), 0);
    }

    /// At a hook, waits until the reader has read the record. Elsewhere, waits only if the ring is
    /// too full, until the reader has made room.
    fn wait_for_reader(&'a self, a: &mut Asm<'a>) {
        let channel = self.channel;
        // `R7` is first how much may stay unread, and then the position that the reader must reach.
        a.mov(R7, 0);
        a.get(R1, SENT_KIND);
        a.only_if(R1, Relation::Equal, RecordKind::Hits as i32, |a| {
            query_ring(a, &channel.ring, RingQuery::Fill);
            a.return_if(R0, Relation::BelowOrEqual, WAIT_FILL, 0);
            a.mov(R7, RESUME_FILL);
        });
        load_control_word(a, channel, ControlWord::Stalled, R1);
        a.return_if(R1, Relation::NotEqual, 0, 0);
        query_ring(a, &channel.ring, RingQuery::Produced);
        a.alu(Alu::Sub, R0, R7);
        a.mov(R7, R0);

        let unheld = a.label();
        a.get(R1, IS_HELD);
        a.jump_if(R1, Relation::Equal, 0, unheld);
        load_control_word(a, channel, ControlWord::HolderIsGone, R1);
        a.jump_if(R1, Relation::NotEqual, 0, unheld);
        a.get(R1, IDS);
        a.put(HOLD_REQUEST, R1);
        a.put(beyond(HOLD_REQUEST, 8), R7);
        a.map(R1, &channel.hold_requests.map);
        a.address(R2, HOLD_REQUEST);
        a.mov(R3, 16);
        a.mov(R4, WAKE_UP);
        a.helper(Helper::RingOutput);
        query_ring(a, &channel.hold_requests, RingQuery::Produced);
        a.mov(R7, R0);
        self.spin(a, "spin_for_holder", &channel.hold_requests);
        a.ret(0);

        a.bind(unheld);
        self.spin(a, "spin_for_reader", &channel.ring);
    }

    /// Spins until `ring` has been read up to the position in `R7`, or waiting is over for all.
    fn spin(&'a self, a: &mut Asm<'a>, name: &'static str, ring: &'a Ring) {
        a.put(LOOP_CONTEXT, R7);
        a.helper(Helper::Nanos);
        a.alu(Alu::Add, R0, SPIN_NANOS);
        a.put(beyond(LOOP_CONTEXT, CONTEXT_DEADLINE), R0);
        let iteration = a.function(name, move |a| {
            a.mov(R6, R2);
            query_ring(a, ring, RingQuery::Consumed);
            a.get(R1, (R6, 0));
            a.return_if(R0, Relation::AboveOrEqual, R1, 1);
            for word in [ControlWord::Stopped, ControlWord::Stalled] {
                load_control_word(a, self.channel, word, R1);
                a.return_if(R1, Relation::NotEqual, 0, 1);
            }
            a.helper(Helper::Nanos);
            a.get(R1, (R6, CONTEXT_DEADLINE));
            a.only_if(R0, Relation::AboveOrEqual, R1, |a| {
                let stalled = control_word(a, self.channel, ControlWord::Stalled, R1);
                a.put(stalled, 1);
                a.ret(1);
            });
            end_iteration_by_rescheduling(a);
        });
        for _ in 0..SPIN_LOOPS {
            a.repeat(iteration, LOOP_CONTEXT);
        }
    }
}

fn look_up_scratch(a: &mut Asm<'_>, channel: &Channel, index: Pointer) {
    a.map(R1, &channel.scratch);
    a.address(R2, index);
    a.helper(Helper::MapLookup);
}

/// For a loop's body whose context is at `R6`. Reading the thread's own stack fails if the thread
/// has been killed, and that ends the loop.
fn end_iteration_by_rescheduling(a: &mut Asm<'_>) {
    reschedule(a, (R6, CONTEXT_STACK_POINTER), (Fp, -16));
    a.return_if(R0, Relation::NotEqual, 0, 1);
    a.ret(0);
}
