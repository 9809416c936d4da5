//! Attaching the kernel's probes, and handing their events to an observer.

use super::maps::{Following, KernelMaps, SharedWords};
use super::program::ProgramWriter;
use super::record::{self, RecordDecoder};
use crate::attach::engine::bpf::asm::Code;
use crate::attach::engine::bpf::{BpfProgram, Hook};
use crate::attach::error::Error;
use crate::kernel::{Btf, syscalls::NUMBER_LIMIT};
use crate::probe::{KernelCapture, KernelHook, KernelProbe, Observer};
use std::ffi::CString;
use std::io;
use std::os::fd::{AsFd, AsRawFd, OwnedFd};
use std::sync::atomic::Ordering::SeqCst;
use std::time::Duration;

/// Events do not wake us, so this is how long they may lie in the ring.
pub const POLL: Duration = Duration::from_millis(4);

/// Room is given back to the kernel in pieces of this size. Doing it for each record would have the
/// two processors fight over one cache line.
const RELEASE_BYTES: u64 = 64 << 10;

/// Whether this process may probe the kernel.
pub fn can_probe_kernel() -> bool {
    let code = crate::attach::engine::bpf::asm::Asm::program(|_| {});
    BpfProgram::load(Hook::Tracepoint, &code).is_ok() && Btf::of_this_kernel().is_ok()
}

/// A program, with the name of its tracepoint.
type NamedProgram = (&'static str, Code);

pub struct KernelSource {
    probes: Vec<KernelProbe>,
    /// The indices of those that only count.
    counting_probes: Vec<usize>,
    maps: KernelMaps,
    programs: Vec<BpfProgram>,
    /// The probes fire until these are closed.
    links: Vec<OwnedFd>,
    /// Of the next record in the ring.
    position: u64,
    words: Vec<u64>,
    decoder: RecordDecoder,
    /// The time of the last event. Two processors can write their records in the other order than
    /// they read the clock, and time must not run backwards.
    latest_nanos: u64,
    /// How many of the lost events the observer has been told of.
    reported_losses: u64,
}

impl KernelSource {
    /// With `only_followed`, the probes fire only in the processes that are given to `follow`, and
    /// in those that they start.
    pub fn open(probes: Vec<KernelProbe>, only_followed: bool) -> Result<KernelSource, Error> {
        let maps =
            KernelMaps::new(probes.len(), only_followed).map_err(|error| match error.kind() {
                io::ErrorKind::PermissionDenied => Error::KernelNeedsRoot,
                _ => Error::system("set up the kernel's probes")(error),
            })?;
        let mut source = KernelSource {
            counting_probes: (0..probes.len())
                .filter(|&index| probes[index].capture.only_counts)
                .collect(),
            probes,
            maps,
            programs: Vec::new(),
            links: Vec::new(),
            position: 0,
            words: Vec::new(),
            decoder: RecordDecoder::default(),
            latest_nanos: 0,
            reported_losses: 0,
        };
        // The tables must stay open until the programs that name them are loaded.
        let (codes, _tables) = source
            .assemble()
            .map_err(Error::system("set up the kernel's probes"))?;
        for (name, code) in codes {
            source
                .attach(name, &code)
                .map_err(|source| Error::Tracepoint { name, source })?;
        }
        tracing::debug!(links = source.links.len(), "attached the kernel's probes");
        Ok(source)
    }

    /// The programs, in the order in which they must be attached, and the tables that they name.
    fn assemble(&self) -> io::Result<(Vec<NamedProgram>, Vec<SharedWords>)> {
        let writer = ProgramWriter::new(&self.maps, self.probes.len())?;
        let mut codes = Vec::new();
        let mut tables = Vec::new();
        if let Some(followed) = &self.maps.followed {
            codes.push(("sched_process_fork", writer.follow_fork(followed)));
            codes.push(("sched_process_exec", writer.follow_exec(followed)));
        }
        for (tracepoint, is_exit) in [("sys_exit", true), ("sys_enter", false)] {
            let table = SharedWords::new(NUMBER_LIMIT as usize)?;
            let mut captures: Vec<&KernelCapture> = Vec::new();
            for (index, KernelProbe { hook, capture }) in self.probes.iter().enumerate() {
                let KernelHook::Syscall { number, returns } = *hook else {
                    continue;
                };
                if returns != is_exit {
                    continue;
                }
                let known = captures.iter().position(|known| *known == capture);
                let position = known.unwrap_or(captures.len());
                if known.is_none() {
                    captures.push(capture);
                }
                let entry = (position as u64 + 1) << 32 | index as u64;
                table.words[number as usize].store(entry, SeqCst);
            }
            if !captures.is_empty() {
                codes.push((tracepoint, writer.syscalls(is_exit, &table, &captures)));
                tables.push(table);
            }
        }
        for (index, probe) in self.probes.iter().enumerate() {
            if let KernelHook::Tracepoint { name, arguments } = probe.hook {
                codes.push((name, writer.tracepoint(index, arguments, &probe.capture)));
            }
        }
        Ok((codes, tables))
    }

    fn attach(&mut self, tracepoint: &str, code: &Code) -> io::Result<()> {
        let program = BpfProgram::load(Hook::Tracepoint, code)?;
        self.links.push(program.attach(&CString::new(tracepoint)?)?);
        self.programs.push(program);
        Ok(())
    }

    pub fn follow(&self, pid: i32, state: Following) {
        self.maps.follow(pid, state);
    }

    /// Hands over the events up to the time `limit`. `convert` turns the kernel's time into the
    /// observer's. Events that are written meanwhile wait for the next call.
    pub fn deliver(
        &mut self,
        limit: u64,
        convert: impl Fn(u64) -> u64,
        observer: &mut dyn Observer,
    ) {
        self.deliver_counts(observer);
        let ring = &self.maps.ring;
        let end = ring.produced();
        let mut released = self.position;
        while self.position < end {
            let Some(next) = ring.peek_at(self.position, &mut self.words) else {
                // A program is in the middle of writing the record.
                std::hint::spin_loop();
                continue;
            };
            let nanos = convert(self.words[record::NANOS]).max(self.latest_nanos);
            if nanos > limit {
                break;
            }
            self.latest_nanos = nanos;
            observer.kernel_event(&self.decoder.decode(&self.words, &self.probes, nanos));
            self.position = next;
            if next - released >= RELEASE_BYTES {
                ring.consume(next);
                released = next;
            }
        }
        if released != self.position {
            ring.consume(self.position);
        }
    }

    fn deliver_counts(&self, observer: &mut dyn Observer) {
        for &probe in &self.counting_probes {
            let count = self.maps.counts.words[probe].swap(0, SeqCst);
            if count > 0 {
                observer.kernel_events_counted(probe, count);
            }
        }
    }

    /// Tells the observer of the events that have been lost since the last call.
    pub fn report_losses(&mut self, observer: &mut dyn Observer) {
        let lost = self.maps.lost.words[0].load(SeqCst);
        if lost > self.reported_losses {
            let reason = "they came faster than they were handled; test the pid or the name first";
            observer.kernel_events_lost(lost - self.reported_losses, reason);
            self.reported_losses = lost;
        }
    }

    /// Ends the probes, and hands over what they have left.
    pub fn finish(mut self, convert: impl Fn(u64) -> u64, observer: &mut dyn Observer) {
        self.links.clear();
        self.deliver(u64::MAX, convert, observer);
        self.report_losses(observer);
        let skipped: u64 = self.programs.iter().filter_map(recursion_misses).sum();
        if skipped > 0 {
            let reason =
                "each came in an interrupt while its own probe was running, in any process";
            observer.kernel_events_lost(skipped, reason);
        }
    }
}

/// How often the kernel has not run a program because it was running on that processor already.
fn recursion_misses(program: &BpfProgram) -> Option<u64> {
    let path = format!("/proc/self/fdinfo/{}", program.as_fd().as_raw_fd());
    let info = std::fs::read_to_string(path).ok()?;
    let count = info
        .lines()
        .find_map(|line| line.strip_prefix("recursion_misses:"))?;
    count.trim().parse().ok()
}
