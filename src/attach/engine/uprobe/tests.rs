//! Runs random plans in the kernel, at a function of the test itself, and compares with the reference interpreter.

use super::bpf::{Hook, Map, MapKind, Program, Uprobe};
use super::bytecode::{ARITHMETIC, Bytecode, COMPARISONS};
use super::channel::{Channel, Following, header};
use super::hit::{self, Audience, Hit};
use super::placement::{Site, Stop, Trap};
use super::trial;
use crate::arch::Reg;
use crate::base::{LinkAddr, LoadBias};
use crate::dwarf::CfaRule;
use crate::probe::Armed;
use crate::trace::raw::SiteId;
use crate::vars::Machine;
use crate::vars::plan::{Address, Label, MAX_SCAN_BYTES, Op, Operand, Plan, Slot, Temp};
use nix::sys::uio::{RemoteIoVec, process_vm_readv};
use proptest::{
    collection::vec, prelude::*, sample::select, strategy::ValueTree, test_runner::TestRunner,
};
use std::io::{IoSliceMut, Write};

const LONG: i32 = MAX_SCAN_BYTES as i32;
/// Short strings, then one beyond the bound of a digest, then one that runs into unreadable memory.
const DATA_BYTES: i32 = 8192 + LONG + 8192;

#[inline(never)]
extern "C" fn probed(data: u64) -> u64 {
    std::hint::black_box(data)
}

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

fn op() -> impl Strategy<Value = Op> {
    let temp = || (0..3u8).prop_map(Temp);
    let operand = move || {
        prop_oneof![
            select(vec![0, 1, 7, 8, 64, 129, 5000, 1 << 63, u64::MAX]).prop_map(Operand::Const),
            temp().prop_map(Operand::Temp),
            Just(Operand::Reg(Reg::RDI)),
            Just(Operand::Module(LinkAddr(24))),
        ]
    };
    let offset = prop_oneof![8 => 0..300, 8 => 4000..8100, 1 => 8190..8200, 4 => DATA_BYTES - 8300..DATA_BYTES - 8190, 4 => DATA_BYTES - 70..DATA_BYTES + 8];
    let near = offset.prop_map(|offset| Address {
        base: Operand::Reg(Reg::RDI),
        offset,
    });
    let from =
        prop_oneof![6 => near, 1 => Just(Address { base: Operand::Const(0), offset: 8 })].boxed();
    let max = || select(vec![8u16, 16, 64, 8184]);
    let ahead = || (1..4u32).prop_map(Label);
    prop_oneof![
        (temp(), operand()).prop_map(|(to, value)| Op::Set { to, value }),
        (temp(), select(&ARITHMETIC[..]), operand(), operand()).prop_map(
            |(to, op, left, right)| Op::Compute {
                to,
                op,
                left,
                right
            }
        ),
        (temp(), from.clone(), select(vec![1u8, 2, 4, 8])).prop_map(|(to, from, size)| Op::Load {
            to,
            from,
            size
        }),
        ahead().prop_map(|to| Op::Jump { to }),
        (select(&COMPARISONS[..]), operand(), operand(), ahead()).prop_map(
            |(when, left, right, to)| Op::JumpIf {
                when,
                left,
                right,
                to
            }
        ),
        temp().prop_map(|temp| Op::EmitValue(Operand::Temp(temp))),
        Just(Op::EmitVector(0)),
        (from.clone(), operand(), max()).prop_map(|(from, len, max)| Op::EmitBytes {
            from,
            len,
            max
        }),
        (from.clone(), max()).prop_map(|(from, max)| Op::EmitString { from, max }),
        (from, operand()).prop_map(|(from, len)| Op::EmitDigest { from, len }),
    ]
}

/// Puts the ops in two loops, makes their labels, which are distances, absolute, and shows the temporaries at the end.
fn slot(body: Vec<Op>) -> Slot {
    let temps = [0, 1, 2].map(Temp);
    let mut ops: Vec<Op> = temps
        .map(|to| Op::Set {
            to,
            value: Operand::Const(3),
        })
        .into();
    ops.extend([
        Op::EmitValue(Operand::Const(1)),
        Op::Repeat { times: 2 },
        Op::Repeat { times: 2 },
    ]);
    for mut op in body {
        if let Op::Jump { to } | Op::JumpIf { to, .. } = &mut op {
            to.0 += ops.len() as u32;
        }
        ops.push(op);
    }
    ops.extend([Op::EndRepeat, Op::EndRepeat]);
    ops.extend(temps.map(|temp| Op::EmitValue(Operand::Temp(temp))));
    Slot { key: 0, ops }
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
    let is_nul = |at: i32| {
        (at < 300 && (at * at) % 23 == 1) || [4100, 8191, DATA_BYTES - 8190].contains(&at)
    };
    let mut file = tempfile::tempfile().unwrap();
    file.write_all(
        &(0..DATA_BYTES)
            .map(|at| if is_nul(at) { 0 } else { (at % 251 + 1) as u8 })
            .collect::<Vec<u8>>(),
    )
    .unwrap();

    let (mut runner, strategy) = (
        TestRunner::deterministic(),
        vec(vec(op(), 1..7).prop_map(slot), 1..3),
    );
    let plans = std::iter::repeat_with(|| Plan {
        slots: strategy.new_tree(&mut runner).unwrap().current(),
    });
    let plans: Vec<Plan> = plans
        .filter(|plan| plan.max_bytes() < 100 << 10)
        .take(150)
        .collect();
    let armed = Armed {
        site: SiteId(5),
        addr: LinkAddr(0),
        semaphore: None,
        stopping: false,
        internal: false,
    };
    let site = |plan: &Plan| {
        Stop::Site(Site {
            armed,
            plan: plan.clone().into(),
            frame: CfaRule::direct(Reg::RDI, 16),
        })
    };
    let traps: Vec<Trap> = plans
        .iter()
        .map(|plan| Trap {
            addr: LinkAddr(0),
            stops: vec![site(plan)],
        })
        .collect();

    let (channel, pid) = (
        Channel::new(kernel.layout).unwrap(),
        std::process::id() as i32,
    );
    let (mut bytecode, offset) = (
        Bytecode::default(),
        trial::own_offset(probed as *const ()).unwrap(),
    );
    let uprobe = |(generation, trap)| Uprobe {
        offset,
        semaphore: None,
        cookie: hit::cookie(generation, bytecode.add(trap)),
    };
    let uprobes: Vec<Uprobe> = (1..).zip(&traps).map(uprobe).collect();
    let bytes = bytecode.encode();
    let code = Map::new(MapKind::Array, 4, bytes.len(), 1).unwrap();
    code.insert(&[0; 4], &bytes).unwrap();
    let hit = Hit {
        channel: &channel,
        audience: Audience::Followed,
        image: 0,
        code: &code,
        code_bytes: bytes.len(),
    };
    let program = Program::load(Hook::Uprobe, &hit.assemble()).unwrap();
    let _link = program
        .link(
            &std::fs::File::open("/proc/self/exe").unwrap(),
            &uprobes,
            Some(pid),
        )
        .unwrap();

    for (generation, plan) in (1..).zip(&plans) {
        // Mapped afresh, so that no page is resident, and beyond the file's end, so that reads there fault.
        let mapping = memmap2::MmapOptions::new()
            .len(DATA_BYTES as usize + 16384)
            .map_raw(&file)
            .unwrap();
        let data = mapping.as_ptr() as u64;
        channel
            .follow(
                pid,
                Following {
                    generation,
                    held: false,
                },
            )
            .unwrap();
        std::hint::black_box(probed as extern "C" fn(u64) -> u64)(data);
        let (mut record, mut expected) = (Vec::new(), Vec::new());
        channel
            .ring
            .consume(channel.ring.peek(&mut record).unwrap());
        plan.run(
            &Here(data),
            LoadBias(probed as *const () as u64),
            &[],
            &mut expected,
        );
        let start = [
            u64::from(armed.site.tag(true)) | (data + 16) << 32,
            8 * expected.len() as u64,
        ];
        assert!(
            record[header::END as usize / 8..] == [&start[..], &expected].concat(),
            "{plan:#?}"
        );
    }
}
