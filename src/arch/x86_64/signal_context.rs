//! The registers that the kernel has saved for a signal handler of our own.

/// The system call that the thread makes when its handler returns, if it was in one that the kernel restarts.
pub struct RestartedCall<'a>(pub &'a mut libc::ucontext_t);

impl RestartedCall<'_> {
    pub fn number(&self) -> i64 {
        self.0.uc_mcontext.gregs[libc::REG_RAX as usize]
    }

    pub fn first_argument(&self) -> u64 {
        self.0.uc_mcontext.gregs[libc::REG_RDI as usize] as u64
    }

    pub fn set_second_argument(&mut self, value: u64) {
        self.0.uc_mcontext.gregs[libc::REG_RSI as usize] = value as i64;
    }
}
