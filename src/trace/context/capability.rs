//! The names of capabilities.

/// By their numbers in the kernel, without `CAP_`.
const NAMES: [&str; 41] = [
    "CHOWN",
    "DAC_OVERRIDE",
    "DAC_READ_SEARCH",
    "FOWNER",
    "FSETID",
    "KILL",
    "SETGID",
    "SETUID",
    "SETPCAP",
    "LINUX_IMMUTABLE",
    "NET_BIND_SERVICE",
    "NET_BROADCAST",
    "NET_ADMIN",
    "NET_RAW",
    "IPC_LOCK",
    "IPC_OWNER",
    "SYS_MODULE",
    "SYS_RAWIO",
    "SYS_CHROOT",
    "SYS_PTRACE",
    "SYS_PACCT",
    "SYS_ADMIN",
    "SYS_BOOT",
    "SYS_NICE",
    "SYS_RESOURCE",
    "SYS_TIME",
    "SYS_TTY_CONFIG",
    "MKNOD",
    "LEASE",
    "AUDIT_WRITE",
    "AUDIT_CONTROL",
    "SETFCAP",
    "MAC_OVERRIDE",
    "MAC_ADMIN",
    "SYSLOG",
    "WAKE_ALARM",
    "BLOCK_SUSPEND",
    "AUDIT_READ",
    "PERFMON",
    "BPF",
    "CHECKPOINT_RESTORE",
];

/// Such as `CAP_CHOWN`, for each bit of `set`.
pub fn capability_names(set: u64) -> Vec<String> {
    let mut names = Vec::new();
    for number in 0..u64::BITS as usize {
        if set & (1 << number) == 0 {
            continue;
        }
        names.push(match NAMES.get(number) {
            Some(name) => format!("CAP_{name}"),
            None => format!("capability {number}"),
        });
    }
    names
}

/// Describes the set `own` by how it differs from `other`.
pub fn describe_capabilities(own: u64, other: u64) -> String {
    /// More names would not fit on a line.
    const MOST_NAMED: usize = 3;

    let names = capability_names(own & !other);
    if own == 0 {
        "none".to_owned()
    } else if names.is_empty() {
        "fewer".to_owned()
    } else if names.len() <= MOST_NAMED {
        names.join(", ")
    } else {
        let more = names.len() - MOST_NAMED;
        format!("{} and {more} more", names[..MOST_NAMED].join(", "))
    }
}
