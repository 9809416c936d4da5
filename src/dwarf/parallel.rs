//! Work spread over the processors.

use rayon::prelude::*;

/// Maps in order. The threads end with the call, so that the process can still fork, and no stray thread takes a
/// signal that its supervisor waits for. Fewer than `worth` items are not worth starting threads for.
pub(super) fn map<T: Sync, U: Send>(
    items: &[T],
    worth: usize,
    work: impl Fn(&T) -> U + Sync,
) -> Vec<U> {
    let in_pool = |pool: &rayon::ThreadPool| pool.install(|| items.par_iter().map(&work).collect());
    let spread = (items.len() >= worth)
        .then(|| rayon::ThreadPoolBuilder::new().build_scoped(|thread| thread.run(), in_pool));
    spread
        .and_then(Result::ok)
        .unwrap_or_else(|| items.iter().map(&work).collect())
}
