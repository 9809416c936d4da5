//! Which of the target's pages a plan may fault in.
//!
//! A plan follows pointers that the program itself may never follow, and a page fault can have
//! effects: it fills a hole in a memory file, waits for a userfaultfd handler or a FUSE server, or
//! grows a stack. So the interpreter reads only pages that are present. When a read fails, it asks
//! here for the missing page, and tries again if it gets it.
//!
//! A page is faulted in if its mapping is private and ordinary: anonymous memory, a file on a disk,
//! or a module. That covers constants and zeroed data that nothing has touched, and what has been
//! swapped out. The other engines follow the same rule.

use super::common::reschedule;
use crate::arch::PAGE_BYTES;
use crate::attach::engine::bpf::asm::{Alu, Asm, Helper, Pointer, Register::*, Relation};
use crate::attach::engine::bpf::read_kernel;
use crate::attach::engine::uprobe::channel::Channel;
use crate::vars::capture::MAX_CHUNK_BYTES;

const PAGE: i32 = PAGE_BYTES as i32;
/// The most pages that one read can touch.
const MAX_PAGES: i32 = (MAX_CHUNK_BYTES as i32 + 2 * PAGE - 2) / PAGE;

// The flags of a mapping, as in `linux/mm.h`.
const VM_MAYSHARE: i32 = 0x80;
const VM_UFFD_MISSING: i32 = 0x200;
const VM_PFNMAP: i32 = 0x400;
const VM_IO: i32 = 0x4000;
const VM_HUGETLB: i32 = 0x40_0000;
const NOT_ORDINARY: i32 = VM_MAYSHARE | VM_UFFD_MISSING | VM_PFNMAP | VM_IO | VM_HUGETLB;

/// The file systems on which a fault allocates memory for good, or asks another process.
const SPECIAL_FILE_SYSTEMS: [u64; 3] = [
    libc::TMPFS_MAGIC as u64,
    RAMFS_MAGIC,
    libc::FUSE_SUPER_MAGIC as u64,
];
const RAMFS_MAGIC: u64 = 0x8584_58f6;

const SPARE: Pointer = (Fp, -8);

/// For a read of `R2` bytes at `R1` that has failed. Leaves 1 in `R0` if it is worth trying again,
/// and 0 if the memory is unreadable.
pub fn fault_in<'a>(a: &mut Asm<'a>, channel: &'a Channel) {
    const IS_ORDINARY: Pointer = (Fp, -16);
    let function = a.function("fault_in", move |a| {
        // `R6` goes from page to page, and `R7` is the end of the read.
        let missing = a.label();
        a.mov(R6, R1);
        a.mov(R7, R1);
        a.alu(Alu::Add, R7, R2);
        for _ in 0..MAX_PAGES {
            read_byte(a, Helper::ReadUser);
            a.jump_if(R0, Relation::NotEqual, 0, missing);
            a.alu(Alu::Or, R6, PAGE - 1);
            a.alu(Alu::Add, R6, 1);
            // Another thread has brought the page in meanwhile.
            a.return_if(R6, Relation::AboveOrEqual, R7, 1);
        }
        a.ret(0);

        a.bind(missing);
        a.put(IS_ORDINARY, 0);
        a.helper(Helper::CurrentTask);
        a.mov(R1, R0);
        a.mov(R2, R6);
        let judge = a.function("judge_mapping", move |a| judge_mapping(a, channel));
        a.callback(R3, judge);
        a.address(R4, IS_ORDINARY);
        a.mov(R5, 0);
        a.helper(Helper::FindMapping);
        // The helper does not wait for the lock on the mappings, so we do.
        a.only_if(R0, Relation::Equal, -libc::EBUSY, |a| {
            a.put(SPARE, 0);
            reschedule(a, SPARE, SPARE);
            a.ret(1);
        });
        a.get(R1, IS_ORDINARY);
        a.return_if(R1, Relation::Equal, 0, 0);
        read_byte(a, Helper::CopyFromUser);
        a.return_if(R0, Relation::NotEqual, 0, 0);
        a.ret(1);
    });
    a.call(function);
}

/// Reads the byte at `R6`. `ReadUser` faults no page in, and `CopyFromUser` does.
fn read_byte(a: &mut Asm<'_>, helper: Helper) {
    a.address(R1, SPARE);
    a.mov(R2, 1);
    a.mov(R3, R6);
    a.helper(helper);
}

/// A callback that stores 1 at `R3` if the mapping at `R2` is ordinary.
fn judge_mapping(a: &mut Asm<'_>, channel: &Channel) {
    let layout = channel.layout;
    let ordinary = a.label();
    let must_be_module = a.label();
    a.mov(R6, R2);
    a.mov(R9, R3);
    read_kernel(a, R1, (R6, layout.mapping_flags), 8, SPARE);
    a.alu(Alu::And, R1, NOT_ORDINARY);
    a.return_if(R1, Relation::NotEqual, 0, 0);
    read_kernel(a, R6, (R6, layout.mapping_file), 8, SPARE);
    a.jump_if(R6, Relation::Equal, 0, ordinary);
    read_kernel(a, R6, (R6, layout.file_inode), 8, SPARE);
    read_kernel(a, R1, (R6, layout.inode_superblock), 8, SPARE);
    read_kernel(a, R1, (R1, layout.superblock_magic), 8, SPARE);
    for magic in SPECIAL_FILE_SYSTEMS {
        a.constant(R2, magic);
        a.jump_if(R1, Relation::Equal, R2, must_be_module);
    }
    a.jump(ordinary);

    a.bind(must_be_module);
    read_kernel(a, R1, (R6, layout.inode_number), 8, SPARE);
    a.map(R1, &channel.module_inodes);
    a.address(R2, SPARE);
    a.helper(Helper::MapLookup);
    a.return_if(R0, Relation::Equal, 0, 0);

    a.bind(ordinary);
    a.put((R9, 0), 1);
    a.ret(0);
}
