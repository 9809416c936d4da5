//! Plumbing that knows nothing of tracing: addresses, text, files, `/proc` and stderr.

mod addr;
mod bytes;
mod clock;
mod create;
mod escape;
pub mod exit;
mod fifo;
mod hex;
mod json_line;
pub mod log;
mod outlet;
pub mod packages;
mod pair;
pub mod parallel;
mod paths;
pub mod procfs;
mod shebang;
pub mod stderr;
mod text;
mod unpack;

pub use addr::{FileOffset, LinkAddr, LoadBias, RuntimeAddr};
pub use bytes::Bytes;
pub use clock::monotonic_nanos;
pub use create::{append_output, check_output, create_output};
pub use escape::{escaped, escaped_lines, print_json};
pub use fifo::open_fifo;
pub use hex::hex;
pub use json_line::{read_json_line, write_json_line};
pub use outlet::{Inbox, Outlet, Patience, Relay, SendFailure};
pub use pair::{Pair, Side};
pub use paths::{base_name, cleaned, is_library_name, library_name, user_cache_folder};
pub use shebang::shebang;
pub use stderr::remark;
pub use text::{decoded, read_text};
pub use unpack::unpacked;
