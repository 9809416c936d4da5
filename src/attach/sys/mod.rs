//! The system calls that have no safe wrapper elsewhere. Each module here exports safe functions only.
#![allow(unsafe_code)]

pub mod fanotify;
pub mod fatal;
pub mod helper;
pub mod maps;
pub mod mark;
pub mod priority;
pub mod process;
pub mod ptrace;
pub mod seize;
pub mod shared;

fn check<T: PartialEq + From<i8>>(result: T) -> std::io::Result<T> {
    if result == T::from(-1) {
        Err(std::io::Error::last_os_error())
    } else {
        Ok(result)
    }
}
