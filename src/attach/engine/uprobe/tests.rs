//! Runs random plans in the kernel, at a function of the test itself, and compares what they emit
//! with what the reference interpreter does.

use super::bytecode::BytecodeBuilder;
use super::channel::{Channel, FollowEntry};
use super::programs::{self, Audience, HitProgram};
use super::record::RingRecord;
use super::trap::{PlannedSite, TrapAction, UprobeTrap};
use super::trial;
use crate::arch::Reg;
use crate::attach::engine::bpf::Uprobe;
use crate::base::{LinkAddr, LoadBias};
use crate::dwarf::CfaRule;
use crate::probe::Armed;
use crate::trace::raw::SiteId;
use crate::vars::Machine;
use crate::vars::plan::random::{DATA_BYTES, DATA_POINTER, random_plans, sample_data};
use nix::sys::uio::{RemoteIoVec, process_vm_readv};
use std::io::{IoSliceMut, Write};
use std::os::unix::fs::MetadataExt;

#[inline(never)]
extern "C" fn probed(data: u64) -> u64 {
    std::hint::black_box(data)
}

/// This very process, with the pointer to the data in every register.
struct Here(u64);

impl Machine for Here {
    fn register(&self, _: Reg) -> u64 {
        self.0
    }

    fn vector(&self, _: u8) -> Option<[u8; 16]> {
        None
    }

    fn thread_pointer(&self) -> u64 {
        unreachable!("the suite compares thread-local variables between engines")
    }

    fn read(&self, addr: u64, into: &mut [u8]) -> Option<()> {
        let remote = [RemoteIoVec {
            base: addr as usize,
            len: into.len(),
        }];
        let read =
            process_vm_readv(nix::unistd::getpid(), &mut [IoSliceMut::new(into)], &remote).ok()?;
        (read == remote[0].len).then_some(())
    }
}

#[test]
fn the_kernel_captures_what_the_reference_does() {
    let kernel = match trial::available() {
        Ok(kernel) => kernel,
        Err(why) => {
            assert!(
                std::env::var_os("CI").is_none(),
                "a test may not be skipped in CI: {why}"
            );
            return writeln!(
                std::io::stderr(),
                "skipped the_kernel_captures_what_the_reference_does: {why}"
            )
            .unwrap();
        }
    };
    let mut file = tempfile::tempfile().unwrap();
    file.write_all(&sample_data()).unwrap();
    let plans = random_plans(150, &[]);
    let armed = Armed {
        site: SiteId(5),
        addr: LinkAddr(0),
        semaphore: None,
        stopping: false,
        internal: false,
    };
    let mut traps = Vec::new();
    for plan in &plans {
        let site = PlannedSite {
            armed,
            plan: plan.clone().into(),
            frame: CfaRule::direct(DATA_POINTER, 16),
        };
        traps.push(UprobeTrap {
            addr: LinkAddr(0),
            actions: vec![TrapAction::Capture(site)],
        });
    }

    // All the uprobes are at one address. The process's generation picks the one that fires.
    let address = probed as *const () as u64;
    let offset = trial::own_offset(address).unwrap();
    let mut bytecode = BytecodeBuilder::default();
    let mut uprobes = Vec::new();
    for (generation, trap) in (1..).zip(&traps) {
        uprobes.push(Uprobe {
            offset,
            semaphore: None,
            cookie: programs::cookie(generation, bytecode.add(trap)),
        });
    }
    let channel = Channel::new(kernel.layout).unwrap();
    // The temporary folder may be in memory.
    channel.add_module_inode(file.metadata().unwrap().ino());
    let program = HitProgram {
        channel: &channel,
        audience: Audience::Followed,
        probe_set: 0,
        bytecode: &bytecode.build(),
    };
    let pid = std::process::id() as i32;
    let ourselves = std::fs::File::open("/proc/self/exe").unwrap();
    let program = program.load().unwrap();
    let _link = program.link(&ourselves, &uprobes, Some(pid)).unwrap();

    for (generation, plan) in (1..).zip(&plans) {
        // Mapped afresh, so that no page is present, and beyond the file's end, where reads fault.
        let mapping = trial::private_mapping(&file, DATA_BYTES as u64 + 16384).unwrap();
        let data = mapping.as_ptr() as u64;
        let entry = FollowEntry {
            generation,
            held: false,
        };
        channel.follow(pid, entry).unwrap();
        std::hint::black_box(probed as extern "C" fn(u64) -> u64)(data);
        let mut words = Vec::new();
        channel.ring.consume(channel.ring.peek(&mut words).unwrap());

        let mut capture = Vec::new();
        plan.run(&Here(data), LoadBias(address), &[], &mut capture);
        let tag_and_frame = u64::from(armed.site.tag(true)) | (data + 16) << 32;
        let expected = [&[tag_and_frame, 8 * capture.len() as u64], &capture[..]].concat();
        assert!(RingRecord::decode(&words).body == expected, "{plan:#?}");
    }
}
