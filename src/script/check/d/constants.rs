//! The constants that DTrace's libraries define: error numbers, signals, flags and registers.

use crate::arch::Reg;
use crate::kernel::{self, Btf};
use nix::{errno::Errno, sys::signal::Signal};

/// Above the highest error number that Linux has.
const ERRNO_LIMIT: i32 = 256;

macro_rules! of_libc {
    ($($name:ident)*) => { [$((stringify!($name), libc::$name as i64)),*] };
}

const NAMED: &[(&str, i64)] = &of_libc!(
    O_ACCMODE O_RDONLY O_WRONLY O_RDWR O_APPEND O_CLOEXEC O_CREAT O_DIRECT O_DIRECTORY O_DSYNC O_EXCL
    O_NOATIME O_NOCTTY O_NOFOLLOW O_NONBLOCK O_NDELAY O_PATH O_SYNC O_TMPFILE O_TRUNC AT_FDCWD
    SEEK_SET SEEK_CUR SEEK_END PROT_NONE PROT_READ PROT_WRITE PROT_EXEC MAP_SHARED MAP_PRIVATE
    MAP_FIXED MAP_ANONYMOUS CLD_EXITED CLD_KILLED CLD_DUMPED AF_UNSPEC AF_UNIX AF_INET AF_INET6
    AF_NETLINK AF_PACKET SOCK_STREAM SOCK_DGRAM SOCK_RAW IPPROTO_IP IPPROTO_ICMP IPPROTO_TCP
    IPPROTO_UDP IPPROTO_IPV6 IPPROTO_ICMPV6 EWOULDBLOCK ENOTSUP
);

/// The value of a name that no program has to declare. The kernel's enumerators are among them.
pub fn constant_named(name: &str) -> Option<i64> {
    if name == "__is_in_first_pid_namespace" {
        return Some(kernel::is_in_first_pid_namespace().into());
    }
    if !name.starts_with(|first: char| first.is_ascii_uppercase()) {
        return None;
    }
    if let Some((_, value)) = NAMED.iter().find(|(known, _)| *known == name) {
        return Some(*value);
    }
    if let Ok(signal) = name.parse::<Signal>() {
        return Some(signal as i64);
    }
    if let Some(number) =
        (1..ERRNO_LIMIT).find(|&number| format!("{:?}", Errno::from_raw(number)) == name)
    {
        return Some(number.into());
    }
    if let Some(reg) = name.strip_prefix("R_").and_then(register) {
        return Some(reg.0.into());
    }
    Btf::of_this_kernel().ok()?.enumerator(name)
}

/// An index of `uregs[]` is our own number for the register.
fn register(name: &str) -> Option<Reg> {
    match name {
        "PC" => Some(Reg::PC),
        "SP" => Some(Reg::STACK_POINTER),
        "FP" => Some(Reg::FRAME_POINTER),
        "R0" => Some(Reg::RESULT),
        _ => Some(Reg::from_name(&name.to_ascii_lowercase())?.0),
    }
}
