//! Reads a URL piece by piece, over HTTP, over HTTPS or from a file.
//!
//! ureq can limit only the whole of a transfer, and a large file may rightly take minutes. So a
//! transfer has a thread of its own, and whoever receives the pieces limits each silence.

use crate::dwarf::elf::copy::open_file;
use std::io::{self, Read};
use std::path::Path;
use std::sync::{Arc, LazyLock, mpsc};
use ureq::tls::{Certificate, RootCerts, TlsConfig};

/// A server that takes longer than the time-out over this many bytes counts as silent.
const PIECE_BYTES: u64 = 16 << 10;

/// How many pieces the network may be ahead of the disk.
const QUEUED_PIECES: usize = 16;

/// A header to send with each request.
#[derive(Clone)]
pub struct HttpHeader {
    pub name: String,
    pub value: String,
}

pub enum DownloadPiece {
    /// The size of the whole, if the server states it.
    Length(u64),
    Data(Vec<u8>),
    End,
}

/// Starts a transfer, which ends when the receiver is dropped. An error of the kind `NotFound`
/// means that the server works, but does not have the file.
pub fn start(
    url: String,
    headers: Vec<HttpHeader>,
) -> io::Result<mpsc::Receiver<io::Result<DownloadPiece>>> {
    let (sender, receiver) = mpsc::sync_channel(QUEUED_PIECES);
    std::thread::Builder::new().spawn(move || {
        // A stalled transfer outlives its caller's patience, and must not take signals that are
        // meant for the supervisor.
        let _ = nix::sys::signal::SigSet::all().thread_block();
        let send = |piece| sender.send(Ok(piece)).map_err(io::Error::other);
        let outcome = transfer(&url, &headers, send);
        // Nobody listens after a time-out.
        let _ = sender.send(outcome.map(|()| DownloadPiece::End));
    })?;
    Ok(receiver)
}

fn transfer(
    url: &str,
    headers: &[HttpHeader],
    send: impl Fn(DownloadPiece) -> io::Result<()>,
) -> io::Result<()> {
    let mut body: Box<dyn Read> = match url.strip_prefix("file://") {
        Some(path) => Box::new(open_file(Path::new(path))?),
        None => {
            let body = request(url, headers)?;
            if let Some(length) = body.content_length() {
                send(DownloadPiece::Length(length))?;
            }
            Box::new(body.into_reader())
        }
    };
    loop {
        let mut data = Vec::new();
        if body.by_ref().take(PIECE_BYTES).read_to_end(&mut data)? == 0 {
            return Ok(());
        }
        send(DownloadPiece::Data(data))?;
    }
}

fn request(url: &str, headers: &[HttpHeader]) -> io::Result<ureq::Body> {
    static AGENT: LazyLock<ureq::Agent> = LazyLock::new(agent);
    let mut request = AGENT.get(url);
    for header in headers {
        request = request.header(&header.name, &header.value);
    }
    match request.call() {
        Ok(response) => Ok(response.into_body()),
        Err(ureq::Error::StatusCode(404)) => Err(io::ErrorKind::NotFound.into()),
        Err(error) => Err(io::Error::other(error)),
    }
}

/// Trusts the system's certificates, or those that `SSL_CERT_FILE` and `SSL_CERT_DIR` name.
fn agent() -> ureq::Agent {
    let trusted = rustls_native_certs::load_native_certs();
    for error in &trusted.errors {
        tracing::debug!(%error, "cannot read a trusted certificate");
    }
    let roots: Vec<Certificate> = trusted
        .certs
        .iter()
        .map(|der| Certificate::from_der(der).to_owned())
        .collect();
    #[expect(
        deprecated,
        reason = "the successor, aws-lc, needs more than a C compiler to build"
    )]
    let provider = Arc::new(rustls::crypto::ring::default_provider());
    let tls = TlsConfig::builder()
        .unversioned_rustls_crypto_provider(provider)
        .root_certs(RootCerts::new_with_certs(&roots))
        .build();
    ureq::Agent::config_builder()
        .tls_config(tls)
        .user_agent(concat!("stepdiff/", env!("CARGO_PKG_VERSION")))
        // An idle connection would stay open for as long as we trace.
        .max_idle_connections(0)
        .build()
        .new_agent()
}
