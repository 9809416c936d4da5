//! The stack with which a program starts.
//!
//! From the stack pointer upwards lie `argc`, the argument pointers, the environment pointers, the auxiliary vector,
//! and then the strings. We build a second such block below the first and move the stack pointer to it. The first
//! stays, since the auxiliary vector points into it. The loader has not run yet, so it too sees only the new block,
//! and heeds `LD_LIBRARY_PATH` and its kin.

use super::changes::lend;
use crate::attach::target::inject::Injector;
use crate::base::Bytes;
use std::io;

pub struct InitialStack {
    /// With its closing `AT_NULL` pair.
    auxiliary: Vec<u64>,
}

impl InitialStack {
    pub fn read(injector: &Injector) -> io::Result<InitialStack> {
        let mut addr = injector.registers.rsp;
        let mut next = || {
            let mut word = [0; 8];
            injector.memory.read(addr, &mut word)?;
            addr += 8;
            io::Result::Ok(u64::from_le_bytes(word))
        };
        let _argc = next()?;
        for _list in ["arguments", "environment"] {
            while next()? != 0 {}
        }
        let mut auxiliary = Vec::new();
        loop {
            let key = next()?;
            auxiliary.extend([key, next()?]);
            if key == libc::AT_NULL {
                return Ok(InitialStack { auxiliary });
            }
        }
    }

    pub fn rebuild(
        &self,
        injector: &mut Injector,
        arguments: &[Bytes],
        environment: &[Bytes],
    ) -> io::Result<()> {
        // The block's size does not depend on its address, so a first copy finds the address for the second.
        let base = lend(injector, &self.block(0, arguments, environment))?;
        injector
            .memory
            .write(base, &self.block(base, arguments, environment))?;
        injector.registers.rsp = base;
        Ok(())
    }

    /// The strings lie back to back, as programs that set their title in `ps` expect.
    fn block(&self, base: u64, arguments: &[Bytes], environment: &[Bytes]) -> Vec<u8> {
        let word_count = 3 + arguments.len() + environment.len() + self.auxiliary.len();
        let mut words = vec![arguments.len() as u64];
        let mut strings = Vec::new();
        for list in [arguments, environment] {
            for string in list {
                words.push(base + (8 * word_count + strings.len()) as u64);
                strings.extend(string.iter().chain(&[0]));
            }
            words.push(0);
        }
        words.extend(&self.auxiliary);
        words
            .into_iter()
            .flat_map(u64::to_le_bytes)
            .chain(strings)
            .collect()
    }
}
