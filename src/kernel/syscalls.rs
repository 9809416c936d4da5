//! The parameters of the system calls: their names, and what kind of value each is.

use crate::arch;
use rustc_hash::FxHashMap;
use std::sync::OnceLock;

/// A line for each group of calls that have the same parameters: `names: parameters`. A parameter is
/// its name, and after a `/` the letter of its kind. One with no letter is an `int`.
const TABLE: &str = include_str!("syscalls.txt");

/// No processor numbers its own calls higher.
pub const NUMBER_LIMIT: u32 = 1024;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum SyscallValue {
    Int,
    UnsignedInt,
    Long,
    /// An `unsigned long` that is a count or a size.
    Size,
    /// Bits that read best in hexadecimal.
    Flags,
    /// Permissions, which read best in octal.
    Mode,
    Pointer,
    /// The address of a C string.
    String,
    /// The address of bytes that the call takes. The next parameter is their number.
    Buffer,
    /// The address of a list of strings that ends with a null pointer.
    StringList,
    /// A descriptor of a folder, or `AT_FDCWD`.
    FolderDescriptor,
    OpenFlags,
    Signal,
}

#[derive(Clone, Copy, Debug)]
pub struct SyscallParameter {
    pub name: &'static str,
    pub kind: SyscallValue,
}

#[derive(Debug)]
pub struct SyscallDescription {
    pub number: u32,
    pub name: String,
    pub parameters: Vec<SyscallParameter>,
}

/// What a call gets that the table does not list.
const UNKNOWN_PARAMETERS: &str = "arg1/x arg2/x arg3/x arg4/x arg5/x arg6/x";

/// Every call of this processor, in the order of their numbers.
pub fn all() -> &'static [SyscallDescription] {
    static ALL: OnceLock<Vec<SyscallDescription>> = OnceLock::new();
    ALL.get_or_init(|| {
        let mut listed = FxHashMap::default();
        for (names, parameters) in TABLE.lines().filter_map(|line| line.split_once(':')) {
            listed.extend(names.split(' ').map(|name| (name, parameters)));
        }
        let mut all = Vec::new();
        for number in 0..NUMBER_LIMIT {
            let Some(name) = arch::syscalls::known_name(number.into()) else {
                continue;
            };
            let parameters = listed.get(name).unwrap_or(&UNKNOWN_PARAMETERS);
            let parameters = parameters.split_whitespace().map(parameter).collect();
            all.push(SyscallDescription {
                number,
                name: name.to_owned(),
                parameters,
            });
        }
        all
    })
}

pub fn numbered(number: u64) -> Option<&'static SyscallDescription> {
    let index = all().binary_search_by_key(&number, |call| call.number.into());
    Some(&all()[index.ok()?])
}

fn parameter(text: &'static str) -> SyscallParameter {
    let (name, letter) = text.split_once('/').unwrap_or((text, ""));
    let kind = match letter {
        "" => SyscallValue::Int,
        "u" => SyscallValue::UnsignedInt,
        "l" => SyscallValue::Long,
        "z" => SyscallValue::Size,
        "x" => SyscallValue::Flags,
        "o" => SyscallValue::Mode,
        "p" => SyscallValue::Pointer,
        "s" => SyscallValue::String,
        "b" => SyscallValue::Buffer,
        "v" => SyscallValue::StringList,
        "d" => SyscallValue::FolderDescriptor,
        "f" => SyscallValue::OpenFlags,
        "g" => SyscallValue::Signal,
        _ => unreachable!("the table has no kind `{letter}`"),
    };
    SyscallParameter { name, kind }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_table_names_only_calls_that_exist_and_each_once() {
        let mut seen = std::collections::HashSet::new();
        for (names, _) in TABLE.lines().filter_map(|line| line.split_once(':')) {
            for name in names.split(' ') {
                assert!(seen.insert(name), "{name} is listed twice");
                assert!(
                    all().iter().any(|call| call.name == name),
                    "there is no call {name}"
                );
            }
        }
        assert!(all().iter().all(|call| call.parameters.len() <= 6));
    }
}
