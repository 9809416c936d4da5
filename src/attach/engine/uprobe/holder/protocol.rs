//! What the reader and the holder say to each other, on a socket.
//!
//! The holder first sends its pid. It then answers each request with an errno, or with 0.

use std::io::{self, Read, Write};
use std::os::unix::net::UnixStream;

#[derive(Clone, Copy, Debug)]
pub enum HolderRequest {
    /// Seize all threads of this process.
    Seize(i32),
    /// Let go of this process now, rather than at each thread's next stop.
    Release(i32),
}

impl HolderRequest {
    /// Pids are positive, so the sign tells the two requests apart.
    pub fn send(self, socket: &UnixStream) -> io::Result<()> {
        match self {
            HolderRequest::Seize(pid) => send_number(socket, pid),
            HolderRequest::Release(pid) => send_number(socket, -pid),
        }
    }

    pub fn receive(socket: &UnixStream) -> io::Result<HolderRequest> {
        let number = receive_number(socket)?;
        if number > 0 {
            Ok(HolderRequest::Seize(number))
        } else {
            Ok(HolderRequest::Release(-number))
        }
    }
}

pub fn send_number(mut socket: &UnixStream, number: i32) -> io::Result<()> {
    socket.write_all(&number.to_ne_bytes())
}

pub fn receive_number(mut socket: &UnixStream) -> io::Result<i32> {
    let mut bytes = [0; 4];
    socket.read_exact(&mut bytes)?;
    Ok(i32::from_ne_bytes(bytes))
}
