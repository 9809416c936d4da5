//! Work spread over the processors.
//!
//! The threads end with the call. So the process can still fork afterwards, and no stray thread
//! takes a signal that the supervisor waits for. rayon's global pool promises neither.

use rayon::prelude::*;

/// Applies `work` to each item, and returns the results in order.
///
/// With fewer than `worth` items, or if no thread can be started, the caller's thread does it all.
pub fn map<T: Sync, U: Send>(items: &[T], worth: usize, work: impl Fn(&T) -> U + Sync) -> Vec<U> {
    if items.len() >= worth {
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
