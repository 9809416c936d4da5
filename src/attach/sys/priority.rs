//! Running the calling thread at real-time priority for a moment.

use nix::errno::Errno;
use std::marker::PhantomData;

/// The highest priority that Linux has for `SCHED_FIFO`.
const HIGHEST: i32 = 99;

/// Dropping it gives the thread its former policy back.
pub struct RealTime {
    policy: i32,
    parameters: libc::sched_param,
    /// It acts on the calling thread, so it must stay there.
    _not_send: PhantomData<*const ()>,
}

impl RealTime {
    pub fn highest() -> Result<RealTime, Errno> {
        let mut parameters = libc::sched_param { sched_priority: 0 };
        // SAFETY: the call takes no pointers.
        let policy = Errno::result(unsafe { libc::sched_getscheduler(0) })?;
        // SAFETY: the kernel writes one `sched_param`.
        Errno::result(unsafe { libc::sched_getparam(0, &mut parameters) })?;
        set_policy(
            libc::SCHED_FIFO,
            &libc::sched_param {
                sched_priority: HIGHEST,
            },
        )?;
        Ok(RealTime {
            policy,
            parameters,
            _not_send: PhantomData,
        })
    }
}

impl Drop for RealTime {
    fn drop(&mut self) {
        // Lowering one's own priority is always allowed.
        let _ = set_policy(self.policy, &self.parameters);
    }
}

fn set_policy(policy: i32, parameters: &libc::sched_param) -> Result<(), Errno> {
    // SAFETY: the kernel reads one `sched_param`.
    Errno::result(unsafe { libc::sched_setscheduler(0, policy, parameters) }).map(drop)
}
