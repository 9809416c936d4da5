//! Everything that depends on the processor. The rest of the program sees it only through this module.
//!
//! `flow/` analyses control flow for any processor. All else comes from the folder of the processor
//! that we are built for, here called `native`. A new processor is a new folder with the same files:
//!
//! | File | What it provides |
//! |---|---|
//! | `machine.rs` | the processor's name, its ELF machine number, and the size of a page |
//! | `regs.rs` | `Reg`: the registers by their DWARF numbers, their roles and their names |
//! | `thread_state.rs` | `Registers`: a stopped thread's registers, and how system calls use them |
//! | `syscalls.rs` | how a result tells of failure, and the modern form of each old system call |
//! | `signal_context.rs` | the system call that one of our own signal handlers has interrupted |
//! | `trap.rs` | the trap instruction, and how far from a module our code may lie |
//! | `ticks.rs` | a counter of time that user code can read |
//! | `prefetch.rs` | a hint that memory is about to be read |
//! | `decode.rs` | the length of each instruction, and what it does to the flow of control |
//! | `detour.rs` | how to divert the calls of a function |
//! | `tables.rs` | how compilers build jump tables, and which addresses code computes |
//! | `data_uses.rs` | which fixed addresses a function's instructions read and write |
//! | `footprint.rs` | the registers and memory that one instruction changes |
//! | `operations.rs` | what one instruction reads and writes, and what its stub records of that |
//! | `abi.rs`, `results.rs`, `static_chain.rs` | where arguments, results and an enclosing frame are passed |
//! | `layout.rs`, `tls.rs` | the layout of frames and of thread-local storage |
//! | `linking.rs`, `thunks.rs` | the PLT, relocations, and the thunks that stand in for branches |
//! | `sdt_operands.rs` | the assembler's operands in a static probe's arguments |
//! | `go.rs` | the register in which Go keeps its goroutine |
//! | `uprobe_hazards.rs` | which instructions can take a uprobe |
//! | `uprobe_state.rs` | where the kernel saves a thread's registers, and a trial of its uprobes |
//!
//! Two other parts are written for each processor: `agents/x86_64.h`, and the rewrite engine's code
//! generator. That is in `attach/engine/rewrite/`, since it needs plans and the trace's records.

mod flow;

#[cfg(target_arch = "x86_64")]
mod x86_64;
#[cfg(target_arch = "x86_64")]
use x86_64 as native;

#[cfg(not(target_arch = "x86_64"))]
compile_error!("stepdiff supports only x86-64; ARCHITECTURE.md says how to add a processor");

pub use flow::graph::{Graph, Handler};
pub use flow::instruction::{DataUse, DirectBranch, Effect, Image, Instruction};
pub use flow::loops::LoopPosition;
pub use flow::operation::{
    AccessLength, AddressOrigin, MachineOperation, OperandAccess, OperationKind, RegisterInput,
    StorageId,
};
pub use native::*;
