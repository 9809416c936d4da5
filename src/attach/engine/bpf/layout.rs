//! Where the fields that our programs read lie in this kernel's structures.

use crate::arch::uprobe_state::KERNEL_THREAD_POINTER_FIELD;
use crate::kernel::Btf;
use std::io;

/// The offsets of fields in the kernel's structures, in bytes.
#[derive(Clone, Copy)]
pub struct KernelLayout {
    pub task_group_leader: i32,
    pub task_pid: i32,
    pub task_exit_code: i32,
    pub task_thread_pointer: i32,
    pub pid_level: i32,
    pub pid_numbers: i32,
    pub mapping_flags: i32,
    pub mapping_file: i32,
    pub file_inode: i32,
    pub inode_number: i32,
    pub inode_superblock: i32,
    pub superblock_magic: i32,
}

/// Where a member of `struct structure` lies in this kernel, in bytes.
pub fn field_offset(structure: &str, member: &str) -> io::Result<i32> {
    let types = Btf::of_this_kernel().map_err(io::Error::other)?;
    let missing = || io::Error::other(format!("its struct {structure} has no member {member}"));
    types.offset(structure, member).ok_or_else(missing)
}

impl KernelLayout {
    pub fn of_this_kernel() -> io::Result<KernelLayout> {
        let task = |field| field_offset("task_struct", field);
        let thread_pointer = field_offset("thread_struct", KERNEL_THREAD_POINTER_FIELD)?;
        Ok(KernelLayout {
            task_group_leader: task("group_leader")?,
            task_pid: task("thread_pid")?,
            task_exit_code: task("exit_code")?,
            task_thread_pointer: task("thread")? + thread_pointer,
            pid_level: field_offset("pid", "level")?,
            pid_numbers: field_offset("pid", "numbers")?,
            mapping_flags: field_offset("vm_area_struct", "vm_flags")?,
            mapping_file: field_offset("vm_area_struct", "vm_file")?,
            file_inode: field_offset("file", "f_inode")?,
            inode_number: field_offset("inode", "i_ino")?,
            inode_superblock: field_offset("inode", "i_sb")?,
            superblock_magic: field_offset("super_block", "s_magic")?,
        })
    }
}
