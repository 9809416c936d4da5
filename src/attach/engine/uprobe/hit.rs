//! The program that runs at each trap: it filters, has the interpreter fill a record, sends it, and may wait.
//!
//! BPF cannot sleep at will, and stopping a thread with a signal would leave it stopped if we died. So a thread that
//! must wait for the reader spins, gives way to others at each turn, and gives up after `SPIN_NANOS`. If the holder
//! has seized it, it spins only until the holder has asked ptrace for a stop. That stop then comes on the way out of
//! the trap, and never in the middle of a system call.

use super::bpf::asm::{Alu, Asm, Code, Helper, Label, Place, Register::*, Size, When};
use super::bpf::{Map, Ring};
use super::bytecode::cell;
use super::channel::{
    Channel, Following, Kind, QUIETLY, Query, RING_BYTES, Shared, WAKING, header, query,
};
use super::interpreter::{self, at, scratch};
use super::life::{self, NAME_BYTES};
use libc::user_regs_struct as Registers;
use std::mem::offset_of;

const SPIN_NANOS: i32 = 2_000_000_000;
/// One BPF loop is over in about half a second.
const SPIN_LOOPS: usize = 8;
/// Beyond this fill a thread waits, until the ring is down to `RESUME_FILL`.
const WAIT_FILL: i32 = RING_BYTES / 2;
const RESUME_FILL: i32 = RING_BYTES / 4;
const DROP_FILL: i32 = RING_BYTES / 16 * 15;

/// Whose hits count.
#[derive(Clone, Copy)]
pub enum Audience<'a> {
    /// The processes that we follow, each through links of its own.
    Followed,
    /// Any process but ours, or with `names` those whose name is a key of that map. They never wait for us.
    Everyone { names: Option<&'a Map> },
}

/// What a trap's link hands to the program.
pub fn cookie(generation: u32, code_offset: u32) -> u64 {
    u64::from(generation) << 32 | u64::from(code_offset)
}

// The frame, below the record that `life` builds.
const IDS: Place = (Fp, -80);
const COOKIE: Place = (Fp, -88);
const HELD: Place = (Fp, -96);
const REMAPPED: Place = (Fp, -104);
/// What a loop's turns share: a word of their own, the thread's stack pointer, and a deadline.
const CONTEXT: Place = (Fp, -128);
const STACK_POINTER: i32 = 8;
const DEADLINE: i32 = 16;
const BELL: Place = (Fp, -144);

pub struct Hit<'a> {
    pub channel: &'a Channel,
    pub audience: Audience<'a>,
    pub image: u32,
    pub code: &'a Map,
    pub code_bytes: usize,
}

fn context(offset: i32) -> Place {
    (Fp, CONTEXT.1 + offset)
}

impl<'a> Hit<'a> {
    /// `R9` holds the thread's registers, and `R6` the scratch area.
    pub fn assemble(&'a self) -> Code {
        Asm::program(|a| {
            a.mov(R9, R1);
            a.helper(Helper::Cookie);
            a.put(COOKIE, R0);
            Shared::Stopped.load(a, self.channel, R1);
            a.unless(R1, When::Equal, 0, |a| a.finish(0));
            self.channel.current_ids(a);
            a.put(IDS, R0);
            match self.audience {
                Audience::Followed => self.admit_followed(a),
                Audience::Everyone { names } => self.admit_anyone(a, names),
            }
            a.get(R1, (R9, offset_of!(Registers, rsp) as i32));
            a.put(context(STACK_POINTER), R1);
            self.claim_scratch(a);
            self.interpret(a);
            self.send(a);
            if matches!(self.audience, Audience::Followed) {
                self.wait(a);
            }
        })
    }

    fn admit_followed(&self, a: &mut Asm<'a>) {
        self.channel.look_up(a, IDS);
        a.unless(R0, When::NotEqual, 0, |a| a.finish(0));
        a.load(Size::U32, R1, (R0, Following::GENERATION));
        a.load(Size::U32, R2, (Fp, COOKIE.1 + 4));
        a.unless(R1, When::Equal, R2, |a| a.finish(0));
        a.load(Size::U32, R1, (R0, Following::HELD));
        a.put(HELD, R1);
    }

    fn admit_anyone(&self, a: &mut Asm<'a>, names: Option<&Map>) {
        a.alu(Alu::Rsh, R0, 32);
        a.unless(R0, When::NotEqual, 0, |a| a.finish(0));
        a.unless(R0, When::NotEqual, nix::unistd::getpid().as_raw(), |a| {
            a.finish(0)
        });
        if let Some(names) = names {
            a.address(R1, life::field(header::END));
            a.mov(R2, NAME_BYTES);
            a.helper(Helper::Comm);
            a.map(R1, names);
            a.address(R2, life::field(header::END));
            a.helper(Helper::MapLookup);
            a.unless(R0, When::NotEqual, 0, |a| a.finish(0));
        }
        self.channel.look_up(a, IDS);
        a.unless(R0, When::NotEqual, 0, |a| {
            a.get(R1, IDS);
            a.put(life::field(header::IDS), R1);
            a.put(life::field(header::DETAIL), 0);
            // Sent first, so that no other thread's hit can overtake it.
            life::send_with_name(a, self.channel, Kind::Found);
            a.map(R1, &self.channel.followed);
            a.address(R2, (Fp, IDS.1 + 4));
            a.address(R3, life::field(header::DETAIL));
            a.mov(R4, 0);
            a.helper(Helper::MapUpdate);
        });
    }

    /// A program that may sleep may also be preempted, so an area for each processor would not do.
    fn claim_scratch(&'a self, a: &mut Asm<'a>) {
        const KEY: Place = (Fp, -8);
        let channel = self.channel;
        let try_one = a.function(move |a| {
            a.mov(R6, R2);
            a.mov(R7, R1);
            a.helper(Helper::Processor);
            a.alu(Alu::Add, R0, R7);
            a.alu(Alu::And, R0, channel.scratch_areas - 1);
            a.mov(R8, R0);
            a.put(KEY, R0);
            look_up_scratch(a, channel, KEY);
            a.unless(R0, When::NotEqual, 0, |a| a.finish(1));
            a.mov(R1, 1);
            a.atomic_swap((R0, scratch::LOCK), R1);
            a.unless(R1, When::NotEqual, 0, |a| {
                a.put((R6, 0), R8);
                a.finish(1);
            });
            a.unless(R7, When::AboveOrEqual, channel.scratch_areas, |a| {
                a.finish(0)
            });
            give_way(a);
        });
        a.put(CONTEXT, -1);
        a.repeat(try_one, CONTEXT);
        look_up_scratch(a, channel, CONTEXT);
        a.unless(R0, When::NotEqual, 0, |a| self.lose_hit(a));
        a.mov(R6, R0);
    }

    fn lose_hit(&'a self, a: &mut Asm<'a>) {
        a.get(R1, IDS);
        a.mov(R2, 1);
        let count_lost = self.channel.count_lost_function(a);
        a.call(count_lost);
        a.finish(0);
    }

    fn interpret(&'a self, a: &mut Asm<'a>) {
        macro_rules! offsets {
            ($($name:ident)*) => { [$(offset_of!(Registers, $name)),*] };
        }
        let by_dwarf_number =
            offsets!(rax rdx rcx rbx rsi rdi rbp rsp r8 r9 r10 r11 r12 r13 r14 r15 rip);
        for (number, offset) in (0..).zip(by_dwarf_number) {
            a.get(R1, (R9, offset as i32));
            a.put(at(number), R1);
        }
        for cell in [
            cell::CURSOR,
            cell::HITS,
            cell::REMAPPED,
            cell::HALTED,
            cell::HASHED,
            cell::HASH,
        ] {
            a.put(at(cell), 0);
        }
        a.load(Size::U32, R1, COOKIE);
        a.put(at(cell::NEXT), R1);
        a.put(CONTEXT, R6);
        let step = interpreter::step(a, self.code, self.code_bytes, self.channel.layout);
        a.repeat(step, CONTEXT);
    }

    fn send(&'a self, a: &mut Asm<'a>) {
        let record = |offset| (R6, scratch::RECORD + offset);
        let (unfinished, sent) = (a.label(), a.label());
        a.get(R1, at(cell::HALTED));
        a.jump_if(R1, When::Equal, 0, unfinished);
        for (to, from) in [(header::IDS, IDS), (header::DETAIL, at(cell::BIAS))] {
            a.get(R1, from);
            a.put(record(to), R1);
        }
        a.store(Size::U32, record(header::KIND), Kind::Hits as i32);
        a.store(Size::U32, record(header::KIND + 4), self.image as i32);
        a.mov(R4, DROP_FILL);
        a.mov(R5, QUIETLY);
        a.get(R1, at(cell::REMAPPED));
        a.put(REMAPPED, R1);
        a.unless(R1, When::Equal, 0, |a| {
            a.store(Size::U32, record(header::KIND), Kind::Remapped as i32);
            a.mov(R4, RING_BYTES);
            a.mov(R5, WAKING);
        });
        a.get(R2, at(cell::CURSOR));
        a.jump_if(R2, When::Above, scratch::MAX_HITS_BYTES, unfinished);
        a.alu(Alu::Add, R2, header::END);
        a.get(R3, at(cell::HITS));
        a.address(R1, record(0));
        let send = self.channel.send_function(a);
        a.call(send);
        a.jump(sent);
        a.bind(unfinished);
        a.put((R6, scratch::LOCK), 0);
        self.lose_hit(a);
        a.bind(sent);
        a.put((R6, scratch::LOCK), 0);
    }

    /// Waits until the reader has dealt with new libraries, or has made room.
    fn wait(&'a self, a: &mut Asm<'a>) {
        let channel = self.channel;
        a.mov(R7, 0);
        a.get(R1, REMAPPED);
        a.unless(R1, When::NotEqual, 0, |a| {
            query(a, &channel.ring, Query::Fill);
            a.unless(R0, When::Above, WAIT_FILL, |a| a.finish(0));
            a.mov(R7, RESUME_FILL);
        });
        Shared::Stalled.load(a, channel, R1);
        a.unless(R1, When::Equal, 0, |a| a.finish(0));
        query(a, &channel.ring, Query::Produced);
        a.alu(Alu::Sub, R0, R7);
        a.mov(R7, R0);
        a.get(R1, HELD);
        a.unless(R1, When::Equal, 0, |a| {
            a.get(R1, IDS);
            a.put(BELL, R1);
            a.put((Fp, BELL.1 + 8), R7);
            a.map(R1, &channel.bell.map);
            a.address(R2, BELL);
            a.mov(R3, 16);
            a.mov(R4, WAKING);
            a.helper(Helper::RingOutput);
            query(a, &channel.bell, Query::Produced);
            a.mov(R7, R0);
            self.spin(a, &channel.bell);
            a.finish(0);
        });
        self.spin(a, &channel.ring);
    }

    /// Until `ring` has been read up to the position in `R7`.
    fn spin(&'a self, a: &mut Asm<'a>, ring: &'a Ring) {
        a.put(CONTEXT, R7);
        a.helper(Helper::Nanos);
        a.alu(Alu::Add, R0, SPIN_NANOS);
        a.put(context(DEADLINE), R0);
        let turn = self.spin_turn(a, ring);
        (0..SPIN_LOOPS).for_each(|_| a.repeat(turn, CONTEXT));
    }

    fn spin_turn(&'a self, a: &mut Asm<'a>, ring: &'a Ring) -> Label {
        a.function(move |a| {
            a.mov(R6, R2);
            query(a, ring, Query::Consumed);
            a.get(R1, (R6, 0));
            a.unless(R0, When::Below, R1, |a| a.finish(1));
            for flag in [Shared::Stopped, Shared::Stalled] {
                flag.load(a, self.channel, R1);
                a.unless(R1, When::Equal, 0, |a| a.finish(1));
            }
            a.helper(Helper::Nanos);
            a.get(R1, (R6, DEADLINE));
            a.unless(R0, When::Below, R1, |a| {
                let stalled = Shared::Stalled.place(a, self.channel, R1);
                a.put(stalled, 1);
                a.finish(1);
            });
            give_way(a);
        })
    }
}

fn look_up_scratch(a: &mut Asm<'_>, channel: &Channel, key: Place) {
    a.map(R1, &channel.scratch);
    a.address(R2, key);
    a.helper(Helper::MapLookup);
}

/// Ends a turn whose context is in `R6`. Reading our own stack as if it were another task's passes a point where even
/// a kernel without preemption reschedules. It fails, and so ends the loop, if the thread has been killed.
fn give_way(a: &mut Asm<'_>) {
    a.helper(Helper::CurrentTask);
    a.mov(R4, R0);
    a.address(R1, (Fp, -16));
    a.mov(R2, 1);
    a.get(R3, (R6, STACK_POINTER));
    a.mov(R5, 0);
    a.helper(Helper::CopyFromTask);
    a.unless(R0, When::Equal, 0, |a| a.finish(1));
    a.finish(0);
}
