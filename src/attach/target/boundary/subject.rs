//! What a system call is about, in the form by which the calls of two runs are paired.

use super::descriptors::NO_DESCRIPTOR;
use super::thread::{CallInProgress, CallingThread};
use crate::base::Bytes;
use std::mem::offset_of;
use std::net::{Ipv4Addr, Ipv6Addr, SocketAddr};

/// The descriptor on which a call works, or `NO_DESCRIPTOR`.
pub fn descriptor(call: &CallInProgress) -> i32 {
    let index = match call.number {
        libc::SYS_read
        | libc::SYS_readv
        | libc::SYS_pread64
        | libc::SYS_preadv
        | libc::SYS_preadv2
        | libc::SYS_write
        | libc::SYS_writev
        | libc::SYS_pwrite64
        | libc::SYS_pwritev
        | libc::SYS_pwritev2
        | libc::SYS_sendfile
        | libc::SYS_lseek
        | libc::SYS_fstat
        | libc::SYS_fstatfs
        | libc::SYS_getdents64
        | libc::SYS_ioctl
        | libc::SYS_fcntl
        | libc::SYS_flock
        | libc::SYS_fsync
        | libc::SYS_fdatasync
        | libc::SYS_fallocate
        | libc::SYS_ftruncate
        | libc::SYS_fchmod
        | libc::SYS_fchown
        | libc::SYS_fsetxattr
        | libc::SYS_close => 0,
        // With an empty path, these are about the descriptor.
        libc::SYS_newfstatat | libc::SYS_statx | libc::SYS_utimensat if call.paths.is_empty() => 0,
        libc::SYS_copy_file_range | libc::SYS_splice => 2,
        libc::SYS_mmap => 4,
        _ => return NO_DESCRIPTOR,
    };
    (call.arguments[index] as i32).max(NO_DESCRIPTOR)
}

/// The last path that a call names, or its address, or the path of its descriptor. `None` if it has
/// none of these. The call's `paths` must have been read.
pub fn subject(thread: &CallingThread, call: &CallInProgress) -> Option<Bytes> {
    if let Some(named) = call.paths.last() {
        return Some(named.path.clone());
    }
    if let Some(address) = address(thread, call) {
        return Some(address);
    }
    match descriptor(call) {
        NO_DESCRIPTOR => None,
        fd => Some(thread.path_of(fd).unwrap_or(format!("fd {fd}").into())),
    }
}

/// The address that a call binds, connects to or sends to, such as `127.0.0.1:80`.
pub fn address(thread: &CallingThread, call: &CallInProgress) -> Option<Bytes> {
    let [addr, len] = match call.number {
        libc::SYS_bind | libc::SYS_connect => [call.arguments[1], call.arguments[2]],
        libc::SYS_sendto => [call.arguments[4], call.arguments[5]],
        _ => return None,
    };
    let len = (len as usize).min(size_of::<libc::sockaddr_storage>());
    describe_address(&thread.bytes(addr, len)?)
}

fn describe_address(raw: &[u8]) -> Option<Bytes> {
    fn field<const N: usize>(raw: &[u8], offset: usize) -> Option<[u8; N]> {
        raw.get(offset..)?.first_chunk().copied()
    }
    // The port is in the same place in both kinds of Internet address.
    let port = || field(raw, offset_of!(libc::sockaddr_in, sin_port)).map(u16::from_be_bytes);
    let host = match i32::from(u16::from_ne_bytes(field(raw, 0)?)) {
        libc::AF_INET => {
            Ipv4Addr::from(field::<4>(raw, offset_of!(libc::sockaddr_in, sin_addr))?).into()
        }
        libc::AF_INET6 => {
            Ipv6Addr::from(field::<16>(raw, offset_of!(libc::sockaddr_in6, sin6_addr))?).into()
        }
        libc::AF_UNIX => {
            let name = raw.get(offset_of!(libc::sockaddr_un, sun_path)..)?;
            // A name that starts with a NUL is in no file system. `ss` shows it with an @.
            let (mark, name) = match name.strip_prefix(&[0]) {
                Some(rest) => (&b"@"[..], rest),
                None => (&b""[..], name),
            };
            let name = name.split(|&byte| byte == 0).next()?;
            return Some(Bytes([b"unix:", mark, name].concat()));
        }
        _ => return None,
    };
    Some(SocketAddr::new(host, port()?).to_string().into())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn addresses_are_shown_as_people_write_them_and_short_ones_not_at_all() {
        let shown = |raw: &[u8]| describe_address(raw).map(|it| it.to_string());
        let internet = [2, 0, 0x1f, 0x90, 127, 0, 0, 1];
        assert_eq!(shown(&internet).unwrap(), "127.0.0.1:8080");
        assert_eq!(shown(b"\x01\0/run/a\0junk").unwrap(), "unix:/run/a");
        assert_eq!(shown(b"\x01\0\0bus").unwrap(), "unix:@bus");
        assert_eq!(shown(&internet[..6]), None);
        assert_eq!(shown(&[]), None);
    }
}
