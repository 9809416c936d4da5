//! What our programs in the kernel share with us: one ring for all records, and the maps that steer them.
//!
//! One ring keeps hits, forks, execs and exits in the order in which they happened. Hits stop short of filling it, so
//! that there is room for the rest. What doesn't fit is counted for its thread, and the count rides on that thread's
//! next record.

use super::bpf::asm::{Alu, Asm, Helper, Label, Place, Register, Register::*, Size, When};
use super::bpf::{Hook, Map, MapKind, Program, Ring, Words, btf::Layout};
use super::interpreter::scratch;
use std::io;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

pub const RING_BYTES: i32 = 32 << 20;
const BELL_BYTES: usize = 256 << 10;
const MAX_PROCESSES: usize = 32 << 10;

/// The offsets of the words with which every record starts.
pub mod header {
    /// A `Kind`, and in the high half the image that was hit.
    pub const KIND: i32 = 0;
    /// The thread, and in the high half its process, as our pid namespace numbers them.
    pub const IDS: i32 = 8;
    pub const NANOS: i32 = 16;
    /// Hits that the thread has lost since its last record.
    pub const LOST: i32 = 24;
    pub const DETAIL: i32 = 32;
    pub const END: i32 = 40;
}

/// With what the header's detail means, and what follows it.
#[derive(Clone, Copy, PartialEq)]
pub enum Kind {
    /// The load bias; hits as in `trace::raw`.
    Hits,
    /// As `Hits`, at the dynamic loader's hook.
    Remapped,
    /// Nothing; the thread's name. A process that we didn't know has come to a system-wide site.
    Found,
    /// The new task's ids; the thread's name.
    Spawn,
    /// Nothing; the new name.
    Exec,
    /// The wait status.
    Exit,
    /// The number of a signal that has no handler; the pc, the code and the address.
    Signal,
}

impl Kind {
    pub const ALL: [Kind; 7] = [
        Kind::Hits,
        Kind::Remapped,
        Kind::Found,
        Kind::Spawn,
        Kind::Exec,
        Kind::Exit,
        Kind::Signal,
    ];
}

/// Words that both sides read and write.
#[derive(Clone, Copy)]
pub enum Shared {
    /// Set once, at the end. The links take a while to close, and nothing may be recorded or wait meanwhile.
    Stopped,
    /// A wait for the reader has run out. Nobody waits again until the reader clears this.
    Stalled,
    /// How long, in nanoseconds, the holder keeps a thread for a reader that makes no progress.
    Patience,
    AnyLost,
    /// Losses that no thread could be charged with.
    LostElsewhere,
    /// The depth and the address of our pid namespace.
    Level,
    Namespace,
}

impl Shared {
    const BYTES: usize = 64;

    /// Reached through `base`.
    pub fn place(self, a: &mut Asm<'_>, channel: &Channel, base: Register) -> Place {
        a.sole_value(base, &channel.shared_map);
        (base, 8 * self as i32)
    }

    pub fn load(self, a: &mut Asm<'_>, channel: &Channel, to: Register) {
        let place = self.place(a, channel, to);
        a.get(to, place);
    }
}

/// What the kernel knows of a process that we follow.
#[derive(Clone, Copy, Default)]
pub struct Following {
    /// Only links whose cookies carry this may fire. An exec or a fork makes it 0, which no link has.
    pub generation: u32,
    /// The holder has seized it.
    pub held: bool,
}

impl Following {
    pub const GENERATION: i32 = 0;
    pub const HELD: i32 = 4;
}

pub struct Channel {
    pub ring: Ring,
    /// Asks the holder to stop a thread: its ids, and the position that the reader must reach first.
    pub bell: Ring,
    pub followed: Map,
    pub scratch: Map,
    pub scratch_areas: i32,
    pub layout: Layout,
    lost: Map,
    shared_map: Map,
    shared: Words,
}

impl Channel {
    pub fn new(layout: Layout) -> io::Result<Channel> {
        let shared_map = Map::new(MapKind::Array, 4, Shared::BYTES, 1)?;
        let processors = std::thread::available_parallelism().map_or(1, usize::from);
        let areas = (4 * processors).next_power_of_two().clamp(32, 1024);
        let channel = Channel {
            ring: Ring::new(RING_BYTES as usize)?,
            bell: Ring::new(BELL_BYTES)?,
            followed: Map::new(MapKind::Hash, 4, 8, MAX_PROCESSES)?,
            scratch: Map::new(MapKind::Array, 4, scratch::END as usize, areas)?,
            scratch_areas: areas as i32,
            layout,
            lost: Map::new(MapKind::Hash, 4, 8, MAX_PROCESSES)?,
            shared: Words::writable(&shared_map, Shared::BYTES)?,
            shared_map,
        };
        Program::load(
            Hook::Tracepoint,
            &Asm::program(|a| channel.find_namespace(a)),
        )?
        .run()?;
        Ok(channel)
    }

    pub fn shared(&self, word: Shared) -> &AtomicU64 {
        &self.shared[word as usize]
    }

    pub fn follow(&self, pid: i32, following: Following) -> io::Result<()> {
        let value = u64::from(following.generation) | u64::from(following.held) << 32;
        self.followed
            .insert(&pid.to_le_bytes(), &value.to_le_bytes())
    }

    pub fn is_followed(&self, pid: i32) -> bool {
        self.followed.get(&pid.to_le_bytes()).is_some()
    }

    pub fn unfollow(&self, pid: i32) {
        self.followed.remove(&pid.to_le_bytes());
    }

    /// Hits that a thread has lost, and that no record has told of.
    pub fn take_lost(&self, tid: i32) -> u64 {
        let lost = self.lost.get(&tid.to_le_bytes());
        self.lost.remove(&tid.to_le_bytes());
        lost.unwrap_or(0)
    }

    fn find_namespace(&self, a: &mut Asm<'_>) {
        const SPARE: Place = (Fp, -8);
        a.helper(Helper::CurrentTask);
        read_kernel(a, R6, (R0, self.layout.thread_pid), 8, SPARE);
        read_kernel(a, R7, (R6, self.layout.pid_level), 4, SPARE);
        a.mov(R1, R7);
        a.alu(Alu::Mul, R1, UPID_BYTES);
        a.alu(Alu::Add, R6, R1);
        read_kernel(
            a,
            R6,
            (R6, self.layout.pid_numbers + UPID_NAMESPACE),
            8,
            SPARE,
        );
        for (word, value) in [(Shared::Level, R7), (Shared::Namespace, R6)] {
            let place = word.place(a, self, R1);
            a.put(place, value);
        }
    }

    /// Leaves the ids of the current task in `R0`, or 0 if it is outside our pid namespace.
    pub fn current_ids<'a>(&'a self, a: &mut Asm<'a>) {
        if self.shared(Shared::Level).load(Relaxed) == 0 {
            return a.helper(Helper::PidTgid);
        }
        a.helper(Helper::CurrentTask);
        a.mov(R1, R0);
        let ids = self.ids_function(a);
        a.call(ids);
    }

    /// A function from a task in `R1` to its ids, or 0.
    pub fn ids_function<'a>(&'a self, a: &mut Asm<'a>) -> Label {
        const SPARE: Place = (Fp, -8);
        let layout = self.layout;
        let level = self.shared(Shared::Level).load(Relaxed) as i32;
        let upid = layout.pid_numbers + level * UPID_BYTES;
        a.function(move |a| {
            let outside = a.label();
            a.mov(R6, R1);
            read_kernel(a, R7, (R6, layout.thread_pid), 8, SPARE);
            read_kernel(a, R8, (R7, layout.pid_level), 4, SPARE);
            a.jump_if(R8, When::LessSigned, level, outside);
            read_kernel(a, R8, (R7, upid + UPID_NAMESPACE), 8, SPARE);
            Shared::Namespace.load(a, self, R1);
            a.jump_if(R8, When::NotEqual, R1, outside);
            read_kernel(a, R8, (R7, upid), 4, SPARE);
            read_kernel(a, R6, (R6, layout.group_leader), 8, SPARE);
            read_kernel(a, R6, (R6, layout.thread_pid), 8, SPARE);
            read_kernel(a, R6, (R6, upid), 4, SPARE);
            a.alu(Alu::Lsh, R6, 32);
            a.alu(Alu::Or, R6, R8);
            a.finish(R6);
            a.bind(outside);
            a.finish(0);
        })
    }

    /// Leaves in `R0` the `Following` of the process whose ids are at `ids`, or null.
    pub fn look_up(&self, a: &mut Asm<'_>, (base, offset): Place) {
        a.map(R1, &self.followed);
        a.address(R2, (base, offset + 4));
        a.helper(Helper::MapLookup);
    }

    /// A function that stamps and sends the record of `R2` bytes at `R1`, or counts `R3` hits as lost. `R4` is the
    /// fill beyond which it isn't sent, and `R5` has the flags that say whether to wake the reader.
    pub fn send_function<'a>(&'a self, a: &mut Asm<'a>) -> Label {
        const FLAGS: Place = (Fp, -8);
        let count_lost = self.count_lost_function(a);
        a.function(move |a| {
            let (stamp, dropped) = (a.label(), a.label());
            [(R6, R1), (R7, R2), (R8, R3), (R9, R4)]
                .into_iter()
                .for_each(|(to, from)| a.mov(to, from));
            a.put(FLAGS, R5);
            query(a, &self.ring, Query::Fill);
            a.jump_if(R0, When::Above, R9, dropped);
            a.put((R6, header::LOST), 0);
            Shared::AnyLost.load(a, self, R1);
            a.jump_if(R1, When::Equal, 0, stamp);
            self.on_lost(a, Helper::MapLookup, (R6, header::IDS));
            a.jump_if(R0, When::Equal, 0, stamp);
            a.get(R1, (R0, 0));
            a.put((R6, header::LOST), R1);
            a.alu(Alu::Add, R8, R1);
            self.on_lost(a, Helper::MapDelete, (R6, header::IDS));
            a.bind(stamp);
            a.helper(Helper::Nanos);
            a.put((R6, header::NANOS), R0);
            a.map(R1, &self.ring.map);
            a.mov(R2, R6);
            a.mov(R3, R7);
            a.get(R4, FLAGS);
            a.helper(Helper::RingOutput);
            a.unless(R0, When::NotEqual, 0, |a| a.finish(0));
            a.bind(dropped);
            a.get(R1, (R6, header::IDS));
            a.mov(R2, R8);
            a.call(count_lost);
            a.finish(0);
        })
    }

    /// A function that charges the thread whose ids are `R1` with `R2` lost hits.
    pub fn count_lost_function<'a>(&'a self, a: &mut Asm<'a>) -> Label {
        const IDS: Place = (Fp, -8);
        const COUNT: Place = (Fp, -16);
        a.function(move |a| {
            a.put(IDS, R1);
            a.put(COUNT, R2);
            a.mov(R6, R2);
            let any = Shared::AnyLost.place(a, self, R1);
            a.put(any, 1);
            self.on_lost(a, Helper::MapLookup, IDS);
            a.unless(R0, When::Equal, 0, |a| {
                a.atomic_add((R0, 0), R6);
                a.finish(0);
            });
            a.address(R3, COUNT);
            a.mov(R4, 0);
            self.on_lost(a, Helper::MapUpdate, IDS);
            a.unless(R0, When::Equal, 0, |a| {
                let elsewhere = Shared::LostElsewhere.place(a, self, R1);
                a.atomic_add(elsewhere, R6);
            });
            a.finish(0);
        })
    }

    fn on_lost(&self, a: &mut Asm<'_>, helper: Helper, ids: Place) {
        a.map(R1, &self.lost);
        a.address(R2, ids);
        a.helper(helper);
    }
}

/// `struct upid`, of which a task has one for each pid namespace around it: a number, and the namespace.
const UPID_BYTES: i32 = 16;
const UPID_NAMESPACE: i32 = 8;

/// Flags for writing to a ring. Waking the reader costs several times what the rest of a hit does.
pub const QUIETLY: i32 = 1;
pub const WAKING: i32 = 2;

#[derive(Clone, Copy)]
pub enum Query {
    Fill = 0,
    Consumed = 2,
    Produced = 3,
}

/// Leaves the answer in `R0`.
pub fn query(a: &mut Asm<'_>, ring: &Ring, what: Query) {
    a.map(R1, &ring.map);
    a.mov(R2, what as i32);
    a.helper(Helper::RingQuery);
}

/// Reads 4 or 8 bytes of the kernel's memory, by way of the word at `spare`. What cannot be read is 0.
pub fn read_kernel(a: &mut Asm<'_>, to: Register, from: Place, bytes: i32, spare: Place) {
    a.address(R3, from);
    a.address(R1, spare);
    a.mov(R2, bytes);
    a.helper(Helper::ReadKernel);
    a.load(if bytes == 4 { Size::U32 } else { Size::U64 }, to, spare);
}
