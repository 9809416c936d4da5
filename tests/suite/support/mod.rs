//! What all tests share: scratch folders, fixtures built from source, and running processes.

mod fixtures;
mod machine;
mod process;
mod scratch;

pub use fixtures::{fixture, marked_line};
pub use machine::{NO_UPROBES, has_fanotify, has_uprobes, installed, is_root, skip};
pub use process::{Ran, Running, run, unique_name, wait_until};
pub use scratch::{STEPDIFF, Scratch};

/// Makes one test for each call of a function, so that the calls run in parallel and fail apart.
///
/// `test_each!(counts { gcc("gcc -O0"), clang("clang -O2") })` gives the tests `counts::gcc` and
/// `counts::clang`, which call `counts` with those arguments.
#[macro_export]
macro_rules! test_each {
    ($function:ident { $($name:ident($($argument:expr),* $(,)?)),+ $(,)? }) => {
        mod $function {
            use super::*;
            $(
                #[test]
                fn $name() {
                    $function($($argument),*);
                }
            )+
        }
    };
}

/// Makes the tests `ptrace`, `rewrite` and `uprobe` of a function that takes an engine's name.
#[macro_export]
macro_rules! test_each_engine {
    ($function:ident) => {
        mod $function {
            #[test]
            fn ptrace() {
                super::$function("ptrace");
            }

            #[test]
            fn rewrite() {
                super::$function("rewrite");
            }

            #[test]
            fn uprobe() {
                $crate::require!($crate::support::has_uprobes(), $crate::support::NO_UPROBES);
                super::$function("uprobe");
            }
        }
    };
}
