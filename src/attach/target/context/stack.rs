//! The stack with which a program starts.
//!
//! From the stack pointer upwards lie `argc`, the argument pointers, the environment pointers, the
//! auxiliary vector, and then the strings. We build a second such block below the first and move
//! the stack pointer to it. The first stays, since the auxiliary vector points into it. The loader
//! has not run yet, so it too sees only the new block, and heeds `LD_LIBRARY_PATH` and the like.

use crate::attach::target::inject::Injector;
use crate::base::Bytes;
use std::io;

const WORD_BYTES: usize = size_of::<u64>();
/// What a program may expect of its stack pointer when it starts.
const STACK_ALIGNMENT: u64 = 16;

/// Writes `bytes` below the stack pointer, and returns their address. They last until the next
/// time that this is called. The program has not run yet, so it keeps nothing there.
pub fn write_below_stack(injector: &mut Injector, bytes: &[u8]) -> io::Result<u64> {
    let room = (bytes.len() + size_of::<libc::timespec>()) as u64;
    let addr = injector.registers.sp().saturating_sub(room) & !(STACK_ALIGNMENT - 1);
    // A stack grows when its own process touches it, but not for a write of ours. Any call that
    // stores something at the address will do.
    injector.call(
        libc::SYS_clock_gettime,
        &[libc::CLOCK_REALTIME as u64, addr],
    )?;
    injector.memory.write(addr, bytes)?;
    Ok(addr)
}

/// Gives a process that is stopped at its exec these arguments and this environment.
pub(super) fn rebuild(
    injector: &mut Injector,
    arguments: &[Bytes],
    environment: &[Bytes],
) -> io::Result<()> {
    let auxiliary = read_auxiliary_vector(injector)?;
    let block_at = |base| block(base, [arguments, environment], &auxiliary);
    // The block's size does not depend on its address, so a first copy finds the address for the
    // second.
    let base = write_below_stack(injector, &block_at(0))?;
    injector.memory.write(base, &block_at(base))?;
    injector.registers.set_sp(base);
    Ok(())
}

/// Includes the closing `AT_NULL` pair.
fn read_auxiliary_vector(injector: &Injector) -> io::Result<Vec<u64>> {
    let mut addr = injector.registers.sp();
    let mut next_word = || {
        let mut word = [0; WORD_BYTES];
        injector.memory.read(addr, &mut word)?;
        addr += WORD_BYTES as u64;
        io::Result::Ok(u64::from_ne_bytes(word))
    };
    let _argc = next_word()?;
    for _list in ["arguments", "environment"] {
        while next_word()? != 0 {}
    }
    let mut auxiliary = Vec::new();
    loop {
        let key = next_word()?;
        auxiliary.extend([key, next_word()?]);
        if key == libc::AT_NULL {
            return Ok(auxiliary);
        }
    }
}

/// `lists` are the arguments and the environment. Their strings lie back to back, as programs that
/// set their title in `ps` expect.
fn block(base: u64, lists: [&[Bytes]; 2], auxiliary: &[u64]) -> Vec<u8> {
    let pointer_count: usize = lists.iter().map(|list| list.len() + 1).sum();
    let strings_start = base + (WORD_BYTES * (1 + pointer_count + auxiliary.len())) as u64;
    let mut words = vec![lists[0].len() as u64];
    let mut strings = Vec::new();
    for list in lists {
        for string in list {
            words.push(strings_start + strings.len() as u64);
            strings.extend_from_slice(string);
            strings.push(0);
        }
        words.push(0);
    }
    words.extend(auxiliary);
    let mut bytes: Vec<u8> = words.into_iter().flat_map(u64::to_ne_bytes).collect();
    bytes.extend(strings);
    bytes
}
