//! Work spread over the processors.
//!
//! The threads end with the call. So the process can still fork afterwards, and no stray thread
//! takes a signal that the supervisor waits for. rayon's global pool promises neither.

use nix::sys::resource::{RLIM_INFINITY, Resource, getrlimit};
use rayon::prelude::*;

/// Applies `work` to each item, and returns the results in order.
///
/// With fewer than `worth` items, or if no thread can be started, the caller's thread does it all.
pub fn map<T: Sync, U: Send>(items: &[T], worth: usize, work: impl Fn(&T) -> U + Sync) -> Vec<U> {
    if items.len() >= worth && !is_address_space_limited() {
        let in_pool = rayon::ThreadPoolBuilder::new().build_scoped(
            |thread| thread.run(),
            |pool| pool.install(|| items.par_iter().map(&work).collect()),
        );
        if let Ok(results) = in_pool {
            return results;
        }
    }
    items.iter().map(&work).collect()
}

/// glibc reserves 64 MiB of address space for each thread's heap. Where `ulimit -v` refuses that, it
/// maps a page for every allocation of the thread, and soon none is left.
fn is_address_space_limited() -> bool {
    getrlimit(Resource::RLIMIT_AS).is_ok_and(|(soft, _)| soft != RLIM_INFINITY)
}
