//! The kinds of request that are recorded as inputs.

use serde::{Deserialize, Serialize};
use std::fmt;

/// When a call leaves an input in the trace.
#[derive(PartialEq)]
enum Recorded {
    Always,
    /// It gives nothing to the program, but it can meet a limit.
    OnFailure,
}

/// Defines `InputCall` from a table of variants, their names in a trace, and when each is recorded.
macro_rules! input_calls {
    ($($variant:ident $name:literal $recorded:ident,)*) => {
        /// `getenv`, or a family of system calls that do the same. A trace stores its name.
        #[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
        #[serde(from = "String", into = "String")]
        pub enum InputCall {
            $($variant,)*
            /// Any other system call that has failed, or one that a later release records. It is
            /// shown and compared by its name.
            Unknown(String),
        }

        impl InputCall {
            pub fn name(&self) -> &str {
                match self {
                    $(InputCall::$variant => $name,)*
                    InputCall::Unknown(name) => name,
                }
            }

            fn recorded(&self) -> Recorded {
                match self {
                    $(InputCall::$variant => Recorded::$recorded,)*
                    InputCall::Unknown(_) => Recorded::OnFailure,
                }
            }
        }

        impl From<String> for InputCall {
            fn from(name: String) -> InputCall {
                match name.as_str() {
                    $($name => InputCall::$variant,)*
                    _ => InputCall::Unknown(name),
                }
            }
        }
    };
}

input_calls! {
    Access    "access"    Always,
    Affinity  "sched_getaffinity" Always,
    Bind      "bind"      OnFailure,
    Chdir     "chdir"     Always,
    Clone     "clone"     OnFailure,
    Connect   "connect"   OnFailure,
    Create    "create"    Always,
    Dup       "dup"       OnFailure,
    Exec      "exec"      OnFailure,
    Flock     "flock"     OnFailure,
    Getcwd    "getcwd"    Always,
    Getegid   "getegid"   Always,
    Getenv    "getenv"    Always,
    Geteuid   "geteuid"   Always,
    Getgid    "getgid"    Always,
    Getrandom "getrandom" Always,
    Getrlimit "getrlimit" Always,
    Getuid    "getuid"    Always,
    Isatty    "isatty"    Always,
    Mkdir     "mkdir"     Always,
    Mmap      "mmap"      OnFailure,
    Open      "open"      Always,
    Pipe      "pipe"      OnFailure,
    Read      "read"      Always,
    Readdir   "readdir"   Always,
    Readlink  "readlink"  Always,
    Rename    "rename"    Always,
    Seek      "seek"      OnFailure,
    Sigaction "sigaction" Always,
    Socket    "socket"    OnFailure,
    Stat      "stat"      Always,
    Statfs    "statfs"    Always,
    Sysinfo   "sysinfo"   Always,
    Umask     "umask"     Always,
    Uname     "uname"     Always,
    Wait      "wait"      Always,
    Winsize   "winsize"   Always,
    Write     "write"     OnFailure,
}

impl InputCall {
    /// If this holds, a run whose trace lacks the call may well have made it with success.
    pub fn is_recorded_only_on_failure(&self) -> bool {
        self.recorded() == Recorded::OnFailure
    }
}

impl Default for InputCall {
    fn default() -> InputCall {
        InputCall::Unknown(String::new())
    }
}

impl From<InputCall> for String {
    fn from(call: InputCall) -> String {
        call.name().to_owned()
    }
}

/// Escaped for a terminal, since an unknown name comes from the file.
impl fmt::Display for InputCall {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&crate::base::escaped(self.name()))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_call_is_stored_as_its_name_whether_we_know_it_or_not() {
        let later = InputCall::Unknown("keyctl".into());
        for (call, json) in [(InputCall::Seek, r#""seek""#), (later, r#""keyctl""#)] {
            assert_eq!(serde_json::to_string(&call).unwrap(), json);
            assert_eq!(serde_json::from_str::<InputCall>(json).unwrap(), call);
        }
    }
}
