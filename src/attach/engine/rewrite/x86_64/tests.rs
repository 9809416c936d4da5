//! Runs the stubs of random plans in a child process, and compares with the reference interpreter.

use super::overlay::INT3;
use super::{FunctionCopy, MovableFunction};
use crate::arch::{PAGE_BYTES, Reg, Registers};
use crate::attach::engine::rewrite::{Area, CopyOptions, CopySite, ProgramPoint, SharedClock};
use crate::attach::sys::ptrace::{self, Resume};
use crate::attach::target::inject::{Injectable, Injector};
use crate::attach::target::memory::{Memory, Stopped};
use crate::attach::target::stops::{OPTIONS, Stop, Stops};
use crate::base::LoadBias;
use crate::dwarf::CfaRule;
use crate::trace::raw::{Batch, Record, SiteId, Timebase};
use crate::trace::shadow::{ChangeBatch, ShadowLayout};
use crate::vars::plan::Plan;
use crate::vars::plan::random::{DATA_BYTES, random_plans, sample_data};
use std::process::{Child, Command};
use std::rc::Rc;

const BIAS: LoadBias = LoadBias(0x5000);
const CODE_BYTES: u64 = 1 << 20;
/// Carry, parity, adjust, zero, sign and overflow.
const ARITHMETIC_FLAGS: u64 = 0x8d5;

/// A stopped child that has an area, the sample data, and room for code.
struct Host {
    child: Child,
    tid: i32,
    memory: Rc<Memory>,
    area: Area,
    clock: SharedClock,
    data: u64,
    /// The address of the made-up function. Its copy goes a page further on.
    site_pc: u64,
    /// Each plan has a site of its own. Their cells are shared, as their keys are the same.
    site: SiteId,
    layout: ShadowLayout,
}

/// How far a thread in a stub has come.
#[derive(Debug, PartialEq)]
enum Progress {
    InStub,
    Finished,
    GaveUpAtGuardedMemory,
}

fn map(injector: &mut Injector, bytes: u64, protection: i32) -> u64 {
    let flags = (libc::MAP_PRIVATE | libc::MAP_ANONYMOUS) as u64;
    let arguments = [0, bytes, protection as u64, flags, u64::MAX];
    injector.call(libc::SYS_mmap, &arguments).unwrap()
}

/// The general registers, the pc and the flags.
fn program_state(registers: &Registers) -> Vec<u64> {
    let general = (0..=Reg::PC.0).map(|number| registers.get(Reg(number)));
    general
        .chain([registers.eflags & ARITHMETIC_FLAGS])
        .collect()
}

impl Host {
    /// The data's pages from `readable_bytes` on cannot be read.
    fn start(readable_bytes: u64) -> Host {
        let child = Command::new("sleep").arg("600").spawn().unwrap();
        let tid = child.id() as i32;
        let mut stops = Stops::default();
        ptrace::seize(
            tid,
            (OPTIONS & !libc::PTRACE_O_TRACEEXIT) & !libc::PTRACE_O_TRACEEXEC,
        )
        .unwrap();
        ptrace::interrupt(tid).unwrap();
        assert_eq!(stops.next_of(tid).unwrap(), Stop::Interrupted);
        let memory = Rc::new(Memory::open(tid).unwrap());
        let mut thread = Injectable {
            tid,
            memory: memory.clone(),
            has_own_filter: false,
            stops: &mut stops,
        };
        let (area, clock, data, site_pc) = thread
            .inject(|injector| {
                let data = map(
                    injector,
                    DATA_BYTES as u64 + 4 * PAGE_BYTES,
                    libc::PROT_NONE,
                );
                injector.call(
                    libc::SYS_mprotect,
                    &[data, readable_bytes, libc::PROT_READ as u64],
                )?;
                let code = map(injector, CODE_BYTES, libc::PROT_READ | libc::PROT_EXEC);
                Ok((
                    Area::create(injector)?,
                    SharedClock::create(injector)?,
                    data,
                    code,
                ))
            })
            .unwrap();
        // Every injection ends with this stop.
        ptrace::resume(tid, Resume::Run, 0).unwrap();
        assert_eq!(stops.next_of(tid).unwrap(), Stop::Interrupted);
        memory.write(data, &sample_data()).unwrap();
        area.set_guarded_memory(&[]);
        Host {
            child,
            tid,
            memory,
            area,
            clock,
            data,
            site_pc,
            site: SiteId(0),
            layout: ShadowLayout::default(),
        }
    }

    /// Puts the thread at the start of the plan's stub, which a trap follows. Returns the copy, and
    /// the registers that the program has at the site, which depend on `seed`.
    fn enter(&mut self, plan: &Plan, seed: u64) -> (FunctionCopy, Registers) {
        self.site.0 += 1;
        let site = CopySite {
            pc: self.site_pc,
            site: self.site,
            cells: self.layout.assign(self.site, plan).unwrap().to_vec(),
            plan: plan.clone().into(),
            cfa: CfaRule::direct(Reg::RBP, 16),
        };
        let options = CopyOptions {
            bias: BIAS,
            clock: self.clock.addr,
            exact_time: false,
            steps: false,
            logs_calls: false,
        };
        let at = self.site_pc + PAGE_BYTES;
        let texts = vec![(self.site_pc, vec![INT3])];
        let function = MovableFunction::new(texts, Vec::new(), true, |_| &[]).unwrap();
        let (copy, patch) = function.copy(at, &[site], options).unwrap();
        self.memory.write(at, &patch.copy).unwrap();
        let abandoned = self.area.abandoned_changes(&self.layout);
        self.area.mirror.borrow_mut().mend(&abandoned, &self.layout);
        self.area.rewind();
        // Stamps are taken in one way while the clock is zero, and in another after that.
        if seed.is_multiple_of(2) {
            self.clock.stamp_always();
        } else {
            self.clock.advance(seed);
        }

        let mut registers = ptrace::registers(self.tid).unwrap();
        let noise = |index: u64| (seed * 16 + index + 1).wrapping_mul(0x9e37_79b9_7f4a_7c15);
        let r = &mut *registers;
        let general = [
            &mut r.rax, &mut r.rdx, &mut r.rcx, &mut r.rbx, &mut r.rsi, &mut r.rbp, &mut r.r8,
            &mut r.r9, &mut r.r10, &mut r.r11, &mut r.r12, &mut r.r13, &mut r.r14, &mut r.r15,
        ];
        for (index, register) in (0..).zip(general) {
            *register = noise(index);
        }
        registers.rdi = self.data;
        registers.eflags =
            (registers.eflags & !ARITHMETIC_FLAGS) | (noise(15) >> 32 & ARITHMETIC_FLAGS);
        // The sleep that it was in must not be restarted.
        registers.orig_rax = u64::MAX;
        registers.set_area_base(self.area.base);
        registers.set_pc(at);
        ptrace::set_registers(self.tid, &registers).unwrap();
        registers.set_pc(self.site_pc);
        (copy, registers)
    }

    /// Lets the thread go on to its next stop, and deals with a fault as the supervisor would.
    fn advance(&mut self, copy: &FunctionCopy, how: Resume) -> Progress {
        ptrace::resume(self.tid, how, 0).unwrap();
        // Another test's thread may take the SIGCHLD, and each step would then wait for a time-out.
        let (_, status) = ptrace::wait(self.tid, true).unwrap().unwrap();
        let stop = Stop::decode(status);
        let pc = ptrace::registers(self.tid).unwrap().pc();
        let info = ptrace::signal_info(self.tid).unwrap();
        match stop {
            Stop::Signal(libc::SIGTRAP) if info.code == libc::SI_KERNEL => {
                ptrace::set_pc(self.tid, pc - 1).unwrap();
                Progress::Finished
            }
            Stop::Signal(libc::SIGTRAP) => Progress::InStub,
            Stop::Signal(libc::SIGSEGV) if copy.code.is_guard_stop(pc) => {
                Progress::GaveUpAtGuardedMemory
            }
            Stop::Signal(libc::SIGSEGV) => {
                self.area.note_bad_page(info.addr);
                ptrace::set_pc(self.tid, copy.code.recovery(pc).unwrap()).unwrap();
                Progress::InStub
            }
            stop => panic!("{stop:?} at {pc:#x}"),
        }
    }

    /// Checks that rolling the thread back would give the program its state, and says where to.
    #[track_caller]
    fn check_way_back(&self, copy: &FunctionCopy, original: &Registers) -> ProgramPoint {
        let mut registers = ptrace::registers(self.tid).unwrap();
        let point = copy.code.roll_back(&mut registers, Some(&self.area));
        assert_eq!(program_state(&registers), program_state(original));
        point.unwrap()
    }

    /// The frame and the capture of each hit that has been recorded since the last call.
    fn hits(&self) -> Vec<(u32, Vec<u64>)> {
        let batch = Batch {
            words: self.area.take_up_to(self.area.cursor()).unwrap(),
            timebase: Timebase {
                origin: 0,
                nanos_per_tick: 1,
            },
        };
        let mut hits = Vec::new();
        let mirror = &mut self.area.mirror.borrow_mut();
        let mut changes = ChangeBatch::new(batch, &self.layout, mirror);
        changes.expand(|whole| {
            for record in whole {
                if let Record::Hit {
                    site,
                    frame,
                    capture,
                } = record
                {
                    assert_eq!(site, self.site);
                    hits.push((frame, capture.to_vec()));
                }
            }
        });
        assert!(changes.words.is_empty());
        hits
    }

    #[track_caller]
    fn check_hit(&self, plan: &Plan, original: &Registers) {
        let mut capture = Vec::new();
        let thread = Stopped::new(self.tid, original, &self.memory);
        plan.run(&thread, BIAS, &[], &mut capture);
        let frame = original.rbp.wrapping_add(16) as u32;
        assert!(self.hits() == [(frame, capture)], "{plan:#?}");
    }
}

impl Drop for Host {
    fn drop(&mut self) {
        let _ = self.child.kill();
        let _ = self.child.wait();
    }
}

fn plans(count: usize) -> impl Iterator<Item = (u64, Plan)> {
    let registers: Vec<Reg> = (0..=Reg::PC.0).map(Reg).collect();
    (0..).zip(random_plans(count, &registers))
}

#[test]
fn a_stub_captures_what_the_reference_does() {
    let mut host = Host::start(DATA_BYTES as u64);
    for (seed, plan) in plans(400) {
        let (copy, original) = host.enter(&plan, seed);
        while host.advance(&copy, Resume::Run) == Progress::InStub {}
        assert!(host.check_way_back(&copy, &original).fired);
        host.check_hit(&plan, &original);
    }
}

#[test]
fn a_stub_can_be_abandoned_at_any_instruction() {
    /// A plan that reads a long string takes millions.
    const MOST_STEPS: usize = 1000;
    let mut host = Host::start(DATA_BYTES as u64);
    let mut finished = 0;
    for (seed, plan) in plans(20) {
        // With guarded memory far below the data, every read calls the routine that looks it up.
        host.area
            .set_guarded_memory(&[PAGE_BYTES..2 * PAGE_BYTES, 3 * PAGE_BYTES..4 * PAGE_BYTES]);
        let (copy, original) = host.enter(&plan, seed);
        let mut recorded = 0;
        for _ in 0..MOST_STEPS {
            let progress = host.advance(&copy, Resume::Step);
            recorded += host.hits().len();
            let point = host.check_way_back(&copy, &original);
            assert_eq!(recorded, usize::from(point.fired));
            if progress == Progress::Finished {
                finished += 1;
                break;
            }
        }
    }
    assert!(finished > 0);
}

/// What it has done to the shadow by then must not be lost, or the next stub would leave those words out.
#[test]
fn a_stub_that_is_run_again_captures_what_the_reference_does() {
    let mut host = Host::start(DATA_BYTES as u64);
    for (seed, plan) in plans(60) {
        let (copy, _) = host.enter(&plan, seed);
        for _ in 0..20 + seed * 3 {
            if host.advance(&copy, Resume::Step) == Progress::Finished {
                break;
            }
        }
        host.hits();
        let (copy, original) = host.enter(&plan, seed);
        while host.advance(&copy, Resume::Run) == Progress::InStub {}
        host.check_hit(&plan, &original);
    }
}

/// The guarded part of the data is also unreadable here, so that any touch shows as a fault.
#[test]
fn a_stub_gives_up_before_it_touches_guarded_memory() {
    for readable_bytes in [PAGE_BYTES, 2 * PAGE_BYTES, 5 * PAGE_BYTES] {
        let mut host = Host::start(readable_bytes);
        let guarded = host.data + readable_bytes..host.data + DATA_BYTES as u64 + 4 * PAGE_BYTES;
        host.area.set_guarded_memory(&[guarded]);
        let mut finished = 0;
        for (seed, plan) in plans(100) {
            let (copy, original) = host.enter(&plan, seed);
            let progress = host.advance(&copy, Resume::Run);
            assert_ne!(progress, Progress::InStub, "it faulted: {plan:#?}");
            let point = host.check_way_back(&copy, &original);
            if progress == Progress::Finished {
                host.check_hit(&plan, &original);
                finished += 1;
            } else {
                assert!(!point.fired && host.hits().is_empty());
            }
        }
        assert!((1..100).contains(&finished));
    }
}
