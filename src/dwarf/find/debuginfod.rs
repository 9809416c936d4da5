//! A debuginfod client, which shares elfutils' cache and settings.
//!
//! Only the servers in `DEBUGINFOD_URLS` are asked. A server that fails once is not asked again in this run, so a dead
//! one costs one time-out however many libraries there are.

use crate::dwarf::Module;
use crate::dwarf::elf::file::hex;
use crate::dwarf::error::Attempt;
use indicatif::{ProgressBar, ProgressStyle};
use std::io::{self, Read, Write};
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, OnceLock, mpsc};
use std::{env, fmt::Write as _, fs, fs::File, time::Duration};

/// How long a server may stay silent, unless `DEBUGINFOD_TIMEOUT` gives other seconds.
const DEFAULT_TIMEOUT: u64 = 5;
/// Unless `DEBUGINFOD_MAXSIZE` gives other bytes. A browser's debug info takes about half of this.
const DEFAULT_MAX_SIZE: u64 = 8 << 30;
const CHUNK: u64 = 16 << 10;

/// The default has no servers.
#[derive(Default)]
pub struct Debuginfod {
    servers: Vec<Server>,
    cache: Option<PathBuf>,
    timeout: Duration,
    max_size: u64,
    offline: AtomicBool,
}

struct Server {
    url: String,
    failure: OnceLock<String>,
}

enum Piece {
    Length(u64),
    Data(Vec<u8>),
    End,
}

impl Debuginfod {
    pub fn from_environment() -> Debuginfod {
        let setting = |name| env::var_os(name).filter(|value| !value.is_empty());
        let number = |name| {
            env::var(name)
                .ok()?
                .parse::<u64>()
                .ok()
                .filter(|&number| number > 0)
        };
        let home = || Some(Path::new(&setting("HOME")?).join(".cache"));
        let standard = || {
            Some(
                setting("XDG_CACHE_HOME")
                    .map(PathBuf::from)
                    .or_else(home)?
                    .join("debuginfod_client"),
            )
        };
        let urls = env::var("DEBUGINFOD_URLS").unwrap_or_default();
        // elfutils lets the list hold settings such as `ima:enforcing` too.
        let urls = urls
            .split_whitespace()
            .filter(|url| !url.starts_with("ima:"));
        Debuginfod {
            servers: urls.map(Server::new).collect(),
            cache: setting("DEBUGINFOD_CACHE_PATH")
                .map(PathBuf::from)
                .or_else(standard),
            timeout: Duration::from_secs(
                number("DEBUGINFOD_TIMEOUT")
                    .unwrap_or(DEFAULT_TIMEOUT)
                    .min(u32::MAX.into()),
            ),
            max_size: number("DEBUGINFOD_MAXSIZE").unwrap_or(DEFAULT_MAX_SIZE),
            offline: AtomicBool::new(false),
        }
    }

    pub fn go_offline(&self) {
        self.offline.store(true, Ordering::Relaxed);
    }

    pub fn is_enabled(&self) -> bool {
        !self.servers.is_empty()
    }

    pub fn debug_file(
        &self,
        build_id: &[u8],
        module: &Module,
        is_right: &dyn Fn(&File) -> bool,
        tried: &mut Vec<Attempt>,
    ) -> Option<PathBuf> {
        let request = Request {
            module,
            build_id,
            resource: "debuginfo".to_owned(),
            cached_as: "debuginfo".to_owned(),
            is_right,
        };
        self.fetch(&request, tried)
    }

    /// `path` is absolute, as the compiler saw it.
    pub fn source(&self, module: &Module, path: &str) -> Option<PathBuf> {
        let cached_as = format!("source{}", path.replace('#', "#_").replace('/', "##"));
        let resource = format!("source{}", percent_encoded(path));
        self.fetch(
            &Request {
                module,
                build_id: module.build_id()?,
                resource,
                cached_as,
                is_right: &|_| true,
            },
            &mut Vec::new(),
        )
    }

    fn fetch(&self, request: &Request, tried: &mut Vec<Attempt>) -> Option<PathBuf> {
        let folder = self
            .cache
            .clone()
            .filter(|_| self.is_enabled())?
            .join(hex(request.build_id));
        let path = folder.join(&request.cached_as);
        // elfutils remembers a miss as an empty file.
        if path.metadata().is_ok_and(|status| status.len() > 0) {
            return Some(path);
        }
        for server in &self.servers {
            let outcome = match server.failure.get() {
                Some(failure) => failure.clone(),
                None if self.offline.load(Ordering::Relaxed) => {
                    "not asked while a process is being traced".to_owned()
                }
                None => match self.download(server, request, &folder) {
                    Ok(()) => return Some(path),
                    Err(error) if error.kind() == io::ErrorKind::NotFound => error.to_string(),
                    Err(error) => {
                        request.module.warn(format_args!(
                            "gave up on the debuginfod server {}: {error}",
                            server.url
                        ));
                        server.failure.get_or_init(|| error.to_string()).clone()
                    }
                },
            };
            tried.push(Attempt {
                place: format!("debuginfod at {}", server.url),
                outcome,
            });
        }
        None
    }

    /// `NotFound` means that the server works, but has nothing of use.
    fn download(&self, server: &Server, request: &Request, folder: &Path) -> io::Result<()> {
        let in_cache =
            |error| io::Error::other(format!("cannot write to {}: {error}", folder.display()));
        let top = folder.parent().unwrap_or(folder);
        let mut file = fs::create_dir_all(top)
            .and_then(|()| tempfile::NamedTempFile::new_in(top))
            .map_err(in_cache)?;
        let bar = progress_bar(request);
        let pieces = receive(format!(
            "{}/buildid/{}/{}",
            server.url,
            hex(request.build_id),
            request.resource
        ));
        let silence = |_| {
            io::Error::other(format!(
                "no answer in {} s (see DEBUGINFOD_TIMEOUT)",
                self.timeout.as_secs()
            ))
        };
        loop {
            match pieces.recv_timeout(self.timeout).map_err(silence)?? {
                Piece::Length(length) => bar.set_length(length),
                Piece::Data(data) => {
                    file.write_all(&data).map_err(in_cache)?;
                    bar.inc(data.len() as u64);
                }
                Piece::End => break,
            }
            if bar.position().max(bar.length().unwrap_or(0)) > self.max_size {
                return Err(unusable(format!(
                    "larger than {} bytes (see DEBUGINFOD_MAXSIZE)",
                    self.max_size
                )));
            }
        }
        if !(request.is_right)(file.as_file()) {
            return Err(unusable(
                "what it sent has not the build-id that was asked for".to_owned(),
            ));
        }
        fs::create_dir_all(folder).map_err(in_cache)?;
        file.persist(folder.join(&request.cached_as))
            .map(drop)
            .map_err(|error| unusable(error.to_string()))
    }
}

impl Server {
    fn new(url: &str) -> Server {
        let url = url.trim_end_matches('/').trim_end_matches("/buildid");
        Server {
            url: if url.contains("://") {
                url.to_owned()
            } else {
                format!("http://{url}")
            },
            failure: OnceLock::new(),
        }
    }
}

struct Request<'r> {
    module: &'r Module,
    build_id: &'r [u8],
    resource: String,
    cached_as: String,
    /// Keeps a wrong file out of the cache, where it would hide the right one for good.
    is_right: &'r dyn Fn(&File) -> bool,
}

fn unusable(reason: String) -> io::Error {
    io::Error::new(io::ErrorKind::NotFound, reason)
}

/// Shown only on a terminal.
fn progress_bar(request: &Request) -> ProgressBar {
    let style = ProgressStyle::with_template("{spinner} {msg} {wide_bar} {bytes}/{total_bytes}");
    let name = request
        .module
        .path()
        .file_name()
        .unwrap_or_default()
        .to_string_lossy();
    let bar = ProgressBar::no_length().with_finish(indicatif::ProgressFinish::AndClear);
    bar.set_style(style.unwrap_or_else(|_| ProgressStyle::default_bar()));
    bar.set_message(format!(
        "downloading {} for {}",
        request.resource,
        name.escape_debug()
    ));
    bar.enable_steady_tick(Duration::from_millis(100));
    bar
}

/// ureq can limit only the whole of a transfer, and a large file may rightly take minutes. So the transfer has a thread
/// of its own, and the caller limits each silence.
fn receive(url: String) -> mpsc::Receiver<io::Result<Piece>> {
    let (sender, receiver) = mpsc::sync_channel(16);
    std::thread::spawn(move || {
        // A stalled transfer outlives the call, and must not take signals that are meant for the supervisor.
        let _ = nix::sys::signal::SigSet::all().thread_block();
        let outcome = transfer(&url, |piece| {
            sender.send(Ok(piece)).map_err(io::Error::other)
        });
        // Nobody listens after a time-out.
        let _ = sender.send(outcome.map(|()| Piece::End));
    });
    receiver
}

fn transfer(url: &str, send: impl Fn(Piece) -> io::Result<()>) -> io::Result<()> {
    #[expect(
        deprecated,
        reason = "the successor, aws-lc, needs more than a C compiler to build"
    )]
    let provider = Arc::new(rustls::crypto::ring::default_provider());
    let tls = ureq::tls::TlsConfig::builder()
        .unversioned_rustls_crypto_provider(provider)
        .build();
    let agent = concat!("stepdiff/", env!("CARGO_PKG_VERSION"));
    let body = match ureq::Agent::config_builder()
        .tls_config(tls)
        .user_agent(agent)
        .build()
        .new_agent()
        .get(url)
        .call()
    {
        Ok(response) => response.into_body(),
        Err(ureq::Error::StatusCode(404)) => return Err(unusable("not there".to_owned())),
        Err(error) => return Err(io::Error::other(error)),
    };
    body.content_length()
        .map(Piece::Length)
        .map(&send)
        .transpose()?;
    let mut reader = body.into_reader();
    loop {
        let mut data = Vec::new();
        if reader.by_ref().take(CHUNK).read_to_end(&mut data)? == 0 {
            return Ok(());
        }
        send(Piece::Data(data))?;
    }
}

fn percent_encoded(path: &str) -> String {
    path.bytes().fold(String::new(), |mut encoded, byte| {
        if byte.is_ascii_alphanumeric() || b"/-._~".contains(&byte) {
            encoded.push(byte.into());
        } else {
            let _ = write!(encoded, "%{byte:02X}");
        }
        encoded
    })
}
