//! Numbers as text, and in the network's byte order.

use super::entry::{Builtin, BuiltinCall, BuiltinResult, builtin};
use crate::arch;
use crate::trace::context::signal_name;
use nix::errno::Errno;
use std::net::Ipv4Addr;

#[rustfmt::skip]
pub const TABLE: &[Builtin] = &[
    builtin("errno_str:string(number:long)", "The name of an error number of either sign: `ENOENT`.", |call| {
        let number = call.long(0).unsigned_abs();
        Ok(errno_name(number).unwrap_or_else(|| format!("E#{number}")).into())
    }),
    builtin("errno_p:long(result:long)", "The number without its sign if it is an error number, or else 0.",
        |call| Ok(errno_name(call.long(0).unsigned_abs()).map_or(0, |_| call.long(0).abs()).into())),
    builtin("return_str:string(base:long, result:long)",
        "A result in decimal, hex or octal, for a `base` of 1, 2 or 3. A failure is written `-2 (ENOENT)`.",
        |call| Ok(describe_result(call.long(0), call.long(1)).into())).has_no_effect(),
    builtin("signal_str:string(number:long)", "The name of a signal, less its `SIG`: `TERM`. With no name, the number.",
        |call| Ok(short_signal_name(call.long(0)).into())),
    builtin("signal_name:string(number:long)", "The same with its `SIG`: `SIGTERM`.",
        |call| Ok(signal_name(call.long(0) as i32).into())).has_no_effect(),
    builtin("syscall_name:string(number:long)", "The name of a system call: `openat`.",
        |call| Ok(arch::syscalls::name(call.long(0)).into())).has_no_effect(),
    builtin("syscall_num:long(name:string)", "Its number, or -1.",
        |call| Ok(arch::syscalls::number(&String::from_utf8_lossy(call.text(0))).unwrap_or(-1).into())).has_no_effect(),
    builtin("open_flags_str:string(flags:long)", "The flags of `open`: `O_WRONLY|O_CREAT`.",
        |call| Ok(open_flags(call.long(0) as i32).into())).has_no_effect(),
    builtin("msecs_to_string:string(milliseconds:long)", "As minutes and seconds: `1m2.003s`.", duration::<3>),
    builtin("usecs_to_string:string(microseconds:long)", "The same, with six digits after the point.", duration::<6>),
    builtin("nsecs_to_string:string(nanoseconds:long)", "The same, with nine.", duration::<9>),
    builtin("bytes_to_string:string(bytes:long)", "In five columns: ` 1023`, `1.50K`, `12.0M`, ` 300G`.",
        |call| Ok(size(call.long(0)).into())),
    builtin("htons:long(n:long)", "The low 2 bytes in the network's order.", swapped::<2>),
    builtin("htonl:long(n:long)", "The low 4.", swapped::<4>),
    builtin("htonll:long(n:long)", "All 8.", swapped::<8>),
    builtin("ntohs:long(n:long)", "The inverse of `htons`.", swapped::<2>),
    builtin("ntohl:long(n:long)", "The inverse of `htonl`.", swapped::<4>),
    builtin("ntohll:long(n:long)", "The inverse of `htonll`.", swapped::<8>),
    builtin("big_endian2:long(n:long)", "The same as `htons`.", swapped::<2>),
    builtin("big_endian4:long(n:long)", "The same as `htonl`.", swapped::<4>),
    builtin("big_endian8:long(n:long)", "The same as `htonll`.", swapped::<8>),
    builtin("ip_ntop:string(address:long)", "An IPv4 address in the network's order, with dots.",
        |call| Ok(Ipv4Addr::from((call.long(0) as u32).to_le_bytes()).to_string().into())),
];

fn open_flags(flags: i32) -> String {
    let access =
        ["O_RDONLY", "O_WRONLY", "O_RDWR", "O_ACCMODE"][(flags & libc::O_ACCMODE) as usize];
    let mut names = vec![access.to_owned()];
    let mut others = nix::fcntl::OFlag::from_bits_retain(flags & !libc::O_ACCMODE).iter_names();
    names.extend(others.by_ref().map(|(name, _)| name.to_owned()));
    if !others.remaining().is_empty() {
        names.push(format!("{:#x}", others.remaining().bits()));
    }
    names.join("|")
}

fn errno_name(number: u64) -> Option<String> {
    let errno = Errno::from_raw(number.try_into().ok()?);
    if errno == Errno::UnknownErrno {
        return None;
    }
    Some(format!("{errno:?}"))
}

fn short_signal_name(number: i64) -> String {
    match number.try_into() {
        Ok(signal) => signal_name(signal).trim_start_matches("SIG").to_owned(),
        Err(_) => number.to_string(),
    }
}

/// `return_str`. SystemTap's `base` is 1 for decimal, 2 for hexadecimal and 3 for octal.
pub fn describe_result(base: i64, number: i64) -> String {
    if number < 0
        && let Some(name) = errno_name(number.unsigned_abs())
    {
        return format!("{number} ({name})");
    }
    match base {
        2 => format!("{number:#x}"),
        3 if number != 0 => format!("0{number:o}"),
        _ => number.to_string(),
    }
}

/// Writes out a count of units, of which a second has 10 to the power of `DIGITS`.
fn duration<const DIGITS: usize>(call: &mut BuiltinCall) -> BuiltinResult {
    let sign = if call.long(0) < 0 { "-" } else { "" };
    let count = call.long(0).unsigned_abs();
    let per_second = 10u64.pow(DIGITS as u32);
    let minutes = count / per_second / 60;
    let seconds = count / per_second % 60;
    let fraction = count % per_second;
    Ok(format!("{sign}{minutes}m{seconds}.{fraction:0DIGITS$}s").into())
}

fn size(bytes: i64) -> String {
    let units = [(30, 'G'), (20, 'M'), (10, 'K')];
    let Some((shift, unit)) = units.into_iter().find(|(shift, _)| bytes >> shift > 0) else {
        return format!("{bytes:5}");
    };
    let whole = bytes >> shift;
    let hundredths = (bytes % (1 << shift) * 100) >> shift;
    match whole {
        ..10 => format!("{whole}.{hundredths:02}{unit}"),
        10..100 => format!("{whole}.{}{unit}", hundredths / 10),
        _ => format!("{whole:4}{unit}"),
    }
}

pub(super) fn swapped<const BYTES: u32>(call: &mut BuiltinCall) -> BuiltinResult {
    Ok(((call.long(0) as u64).swap_bytes() >> (64 - 8 * BYTES)).into())
}
