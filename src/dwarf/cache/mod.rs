//! Keeps what is expensive to get from debug info, for later runs.
//!
//! The cache is a folder of entries. An entry is a file with a list of parts, which the cache does
//! not look into: unpacked sections, indexes of units, or the sites of a module.
//!
//! - **An entry is never wrong.** A build-id only names it, since a program can claim any build-id
//!   and a rebuilt file can keep its own. The entry counts only if it was made by this very
//!   stepdiff from these very files (`key`), and if its checksum holds (`entry`).
//! - **Nobody else can write one.** We put traps where an entry says, so the folder and the entry
//!   must be ours alone (`folder`).
//! - **An entry never changes.** It is written under another name and then renamed, so concurrent
//!   runs need no locks, and it can be mapped into memory (`mapping`).
//! - **The cache is never needed.** After any failure the caller does without it, and only the
//!   debug log tells.

mod entry;
mod folder;
mod key;
mod mapping;
mod store;

#[cfg(any(test, fuzzing))]
pub use entry::fuzz;
pub use key::CacheKey;
pub use mapping::release_pages;
pub use store::{DebugCache, decoded, encoded};
