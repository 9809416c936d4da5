//! The aliases `syscall.NAME` and `syscall.NAME.return`, written from the table of system calls.
//!
//! There are over 700, so only those that a script may name are written and parsed. Each stands for
//! `__syscall(NUMBER)`, and sets a local for each argument, as SystemTap's tapset does.

use crate::kernel::syscalls::{self, SyscallDescription, SyscallParameter, SyscallValue};
use crate::script::front::ast::{Point, ScriptFile};
use std::fmt::Write;

/// SystemTap has one family of aliases for each way in which it can find a call.
const FAMILIES: [&str; 4] = ["syscall", "nd_syscall", "tp_syscall", "dw_syscall"];

/// SystemTap's names for calls that the kernel names otherwise.
const RENAMED: [(&str, &str); 4] = [
    ("pread64", "pread"),
    ("pwrite64", "pwrite"),
    ("newfstatat", "fstatat"),
    ("umount2", "umount"),
];

/// How much of a buffer `argstr` shows, as in SystemTap.
const SHOWN_BUFFER_BYTES: usize = 50;

/// How many of a program's arguments `argstr` shows. Each takes two reads of the process.
const SHOWN_ARGUMENTS: usize = 12;

/// The source of a library with the aliases that these files may name. The first is the script.
pub fn aliases_for(files: &[ScriptFile]) -> String {
    let mut points: Vec<&Point> = Vec::new();
    for file in files {
        points.extend(file.probes.iter().flat_map(|probe| &probe.points));
        points.extend(file.aliases.iter().flat_map(|alias| &alias.points));
    }
    // A local would hide the script's global of the same name.
    let is_free = |name: &str| {
        !files[0]
            .globals
            .iter()
            .any(|global| &*global.name.text == name)
    };
    let mut source = String::new();
    for family in FAMILIES {
        let of_family = points
            .iter()
            .filter(|point| point.components[0].name == family);
        let wanted: Vec<_> = of_family
            .filter_map(|point| point.components.get(1))
            .collect();
        if wanted.is_empty() {
            continue;
        }
        for call in syscalls::all() {
            let renamed = RENAMED.iter().find(|(name, _)| *name == call.name);
            let usual_name = renamed.map_or(&*call.name, |(_, name)| name);
            if wanted.iter().any(|pattern| pattern.matches(usual_name)) {
                write_aliases(&mut source, family, usual_name, call, &is_free);
            }
            // The kernel's own name works too, but no wildcard may find the call twice.
            if renamed.is_some()
                && wanted.iter().any(|pattern| pattern.name == call.name)
                && !wanted.iter().any(|pattern| pattern.name.contains('*'))
            {
                write_aliases(&mut source, family, &call.name, call, &is_free);
            }
        }
    }
    source
}

fn write_aliases(
    source: &mut String,
    family: &str,
    name: &str,
    call: &SyscallDescription,
    is_free: &dyn Fn(&str) -> bool,
) {
    let mut at_entry = vec![("name".to_owned(), format!("{name:?}"))];
    let mut at_return = at_entry.clone();
    let mut conversions = Vec::new();
    let mut values = String::new();
    for (index, parameter) in call.parameters.iter().enumerate() {
        let (conversion, value) = shown(parameter, call.parameters.get(index + 1));
        at_entry.extend(locals(parameter, &value));
        conversions.push(conversion);
        values += &format!(", {value}");
    }
    at_entry.push((
        "argstr".into(),
        format!("sprintf({:?}{values})", conversions.join(", ")),
    ));
    let base = if ["mmap", "mremap", "brk", "shmat"].contains(&name) {
        2
    } else {
        1
    };
    at_return.push(("retval".into(), "$return".into()));
    at_return.push(("retstr".into(), format!("return_str({base}, $return)")));
    for (suffix, assignments) in [("", at_entry), (".return", at_return)] {
        // Writing to a string cannot fail.
        let _ = writeln!(
            source,
            "probe {family}.{name}{suffix} = __syscall({}){suffix} {{",
            call.number
        );
        for (local, value) in assignments.iter().filter(|(local, _)| is_free(local)) {
            let _ = writeln!(source, "    {local} = {value}");
        }
        *source += "}\n";
    }
}

/// The conversion and the expression by which `argstr` shows an argument.
fn shown(parameter: &SyscallParameter, next: Option<&SyscallParameter>) -> (&'static str, String) {
    let variable = format!("${}", parameter.name);
    match parameter.kind {
        SyscallValue::Int | SyscallValue::Long => ("%d", variable),
        SyscallValue::UnsignedInt | SyscallValue::Size => ("%u", variable),
        SyscallValue::Flags | SyscallValue::Pointer => ("%#x", variable),
        SyscallValue::Mode => ("%#o", variable),
        SyscallValue::String => ("%s", format!("user_string_quoted({variable})")),
        SyscallValue::FolderDescriptor => (
            "%s",
            format!(
                "({variable} == {} ? \"AT_FDCWD\" : sprint({variable}))",
                libc::AT_FDCWD
            ),
        ),
        SyscallValue::OpenFlags => ("%s", format!("open_flags_str({variable})")),
        SyscallValue::Signal => ("%s", format!("signal_name({variable})")),
        SyscallValue::Buffer => {
            let len = next.map_or("0".into(), |next| format!("${}", next.name));
            let most = SHOWN_BUFFER_BYTES;
            (
                "%s",
                format!("user_buffer_quoted({variable}, {len} < {most} ? {len} : {most}, {most})"),
            )
        }
        SyscallValue::StringList => {
            let element =
                |index: usize| format!("user_long({variable} + {})", index * size_of::<u64>());
            let mut list = format!("({} ? \", ...\" : \"\")", element(SHOWN_ARGUMENTS));
            for index in (0..SHOWN_ARGUMENTS).rev() {
                let (pointer, comma) = (element(index), if index == 0 { "" } else { ", " });
                list = format!(
                    "({pointer} ? \"{comma}\" . user_string_quoted({pointer}) . {list} : \"\")"
                );
            }
            ("%s", format!("\"[\" . {list} . \"]\""))
        }
    }
}

/// The locals for an argument, each with its value. `shown` is what `argstr` has for it.
fn locals(parameter: &SyscallParameter, shown: &str) -> Vec<(String, String)> {
    let name = parameter.name;
    let variable = format!("${name}");
    let with = |suffix: &str, value: &str| (format!("{name}{suffix}"), value.to_owned());
    match parameter.kind {
        SyscallValue::Pointer => vec![with("_uaddr", &variable)],
        SyscallValue::Buffer => vec![with("_uaddr", &variable), with("_str", shown)],
        SyscallValue::String => {
            vec![
                with("", shown),
                with("_unquoted", &format!("user_string_nofault({variable})")),
                with("_uaddr", &variable),
            ]
        }
        SyscallValue::StringList => vec![with("_uaddr", &variable), ("args".into(), shown.into())],
        SyscallValue::FolderDescriptor | SyscallValue::OpenFlags => {
            vec![with("", &variable), with("_str", shown)]
        }
        SyscallValue::Signal => vec![with("", &variable), with("_name", shown)],
        _ => vec![with("", &variable)],
    }
}
