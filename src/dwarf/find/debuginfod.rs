//! A debuginfod client, which shares elfutils' cache and the settings of
//! debuginfod-client-config(7).
//!
//! Only the servers in `DEBUGINFOD_URLS` are asked. A server that has failed is not asked again in
//! this run, so a dead one costs one time-out however many libraries there are.

use super::download::{self, DownloadPiece, HttpHeader};
use crate::base::{hex, remark, user_cache_folder};
use crate::dwarf::elf::file::ElfFile;
use crate::dwarf::error::Attempt;
use crate::dwarf::warnings::Warnings;
use indicatif::{ProgressBar, ProgressStyle};
use std::fmt::Write as _;
use std::io::{self, Write};
use std::path::{Path, PathBuf};
use std::sync::OnceLock;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::{Duration, Instant};
use std::{env, fs};
use tempfile::NamedTempFile;

/// elfutils' defaults for `DEBUGINFOD_TIMEOUT`, in seconds, and for `DEBUGINFOD_RETRY_LIMIT`.
const DEFAULT_TIMEOUT: u64 = 90;
const DEFAULT_RETRIES: u64 = 2;

/// The default for `DEBUGINFOD_MAXSIZE`. elfutils has none, so there a server can fill the disk. A
/// browser's debug info takes about half of this.
const DEFAULT_MAX_SIZE: u64 = 8 << 30;

/// How often the spinner of the progress bar moves.
const SPINNER_TICK: Duration = Duration::from_millis(100);

pub struct Debuginfod {
    servers: Vec<Server>,
    cache: Option<PathBuf>,
    /// For how many seconds a server may be silent. Here and below, `None` is no limit.
    timeout: Option<u64>,
    /// How many seconds a whole download may take.
    max_time: Option<u64>,
    max_size: Option<u64>,
    retries: u64,
    headers_file: Option<PathBuf>,
    /// Whether each request is told on stderr, even if that is no terminal.
    is_verbose: bool,
    offline: AtomicBool,
}

struct Server {
    url: String,
    failure: OnceLock<String>,
}

#[derive(Clone, Copy)]
pub enum Artifact<'a> {
    DebugInfo,
    /// By its absolute path, as the compiler saw it.
    Source(&'a str),
}

/// What is asked for, and on behalf of which module.
pub struct ArtifactQuery<'q> {
    pub module: &'q Path,
    pub warnings: &'q Warnings,
    pub build_id: &'q [u8],
    pub artifact: Artifact<'q>,
}

/// Why a download gave no file.
enum DownloadFailure {
    /// The server works, but has nothing of use.
    Unavailable(String),
    /// Another attempt may succeed.
    Transient(String),
    /// Another attempt would only take as long again, or fail in the same way.
    Lasting(String),
}

impl Debuginfod {
    pub fn from_environment() -> Debuginfod {
        let mut servers = Vec::new();
        for url in env::var("DEBUGINFOD_URLS")
            .unwrap_or_default()
            .split_whitespace()
        {
            // elfutils lets the list hold settings such as `ima:enforcing` too.
            if !url.starts_with("ima:") {
                servers.push(Server::new(url));
            }
        }
        Debuginfod {
            servers,
            cache: cache_folder(),
            timeout: limit_setting("DEBUGINFOD_TIMEOUT", Some(DEFAULT_TIMEOUT)),
            max_time: limit_setting("DEBUGINFOD_MAXTIME", None),
            max_size: limit_setting("DEBUGINFOD_MAXSIZE", Some(DEFAULT_MAX_SIZE)),
            retries: limit_setting("DEBUGINFOD_RETRY_LIMIT", Some(DEFAULT_RETRIES)).unwrap_or(0),
            headers_file: path_setting("DEBUGINFOD_HEADERS_FILE"),
            is_verbose: env::var_os("DEBUGINFOD_VERBOSE").is_some()
                || env::var_os("DEBUGINFOD_PROGRESS").is_some(),
            offline: AtomicBool::new(false),
        }
    }

    /// From now on only the cache is used.
    pub fn go_offline(&self) {
        self.offline.store(true, Ordering::Relaxed);
    }

    pub fn has_lost_server(&self) -> bool {
        self.servers
            .iter()
            .any(|server| server.failure.get().is_some())
    }

    pub fn is_enabled(&self) -> bool {
        !self.servers.is_empty()
    }

    /// The artifact's path in the cache. Each server that does not give it is added to `tried`.
    pub fn fetch(&self, query: &ArtifactQuery, tried: &mut Vec<Attempt>) -> Option<PathBuf> {
        if !self.is_enabled() {
            return None;
        }
        let cache = self.cache.as_deref()?;
        let path = cache
            .join(hex(query.build_id))
            .join(query.artifact.name_in_cache());
        // elfutils remembers a miss as an empty file.
        if path.metadata().is_ok_and(|status| status.len() > 0) {
            return Some(path);
        }
        for server in &self.servers {
            match self.ask(server, query, cache, &path) {
                Ok(()) => return Some(path),
                Err(outcome) => {
                    tried.push(Attempt {
                        place: format!("debuginfod at {}", server.url),
                        outcome,
                    });
                }
            }
        }
        None
    }

    /// Downloads to `path`, with retries, or says why not.
    fn ask(
        &self,
        server: &Server,
        query: &ArtifactQuery,
        cache: &Path,
        path: &Path,
    ) -> Result<(), String> {
        if let Some(failure) = server.failure.get() {
            return Err(failure.clone());
        }
        if self.offline.load(Ordering::Relaxed) {
            return Err("not asked while a process is being traced".to_owned());
        }
        let mut retries = self.retries;
        loop {
            match self.download(server, query, cache, path) {
                Ok(()) => return Ok(()),
                Err(DownloadFailure::Unavailable(reason)) => return Err(reason),
                Err(DownloadFailure::Transient(reason)) if retries > 0 => {
                    tracing::debug!(server = server.url, reason, "asking again");
                    retries -= 1;
                }
                Err(DownloadFailure::Transient(reason) | DownloadFailure::Lasting(reason)) => {
                    let url = &server.url;
                    query.warnings.add(format_args!(
                        "gave up on the debuginfod server {url}: {reason}"
                    ));
                    return Err(server.failure.get_or_init(|| reason).clone());
                }
            }
        }
    }

    fn download(
        &self,
        server: &Server,
        query: &ArtifactQuery,
        cache: &Path,
        path: &Path,
    ) -> Result<(), DownloadFailure> {
        let unwritable = |error| cannot_write(cache, error);
        fs::create_dir_all(cache).map_err(unwritable)?;
        let mut file = NamedTempFile::new_in(cache).map_err(unwritable)?;
        self.receive(server.url_of(query), query, &mut file)?;
        // A wrong file in the cache would hide the right one from every later run.
        if let Artifact::DebugInfo = query.artifact {
            let elf = ElfFile::read(file.as_file(), file.path());
            if !elf.is_ok_and(|elf| elf.build_id() == Some(query.build_id)) {
                let reason = "what it sent has not the build-id that was asked for";
                return Err(DownloadFailure::Unavailable(reason.to_owned()));
            }
        }
        fs::create_dir_all(path.parent().unwrap_or(cache)).map_err(unwritable)?;
        // This fails for a source file whose path is too long for a file's name.
        file.persist(path)
            .map_err(|error| DownloadFailure::Unavailable(error.to_string()))?;
        Ok(())
    }

    fn receive(
        &self,
        url: String,
        query: &ArtifactQuery,
        file: &mut NamedTempFile,
    ) -> Result<(), DownloadFailure> {
        tracing::debug!(url, "downloading");
        if self.is_verbose {
            remark(format_args!("downloading {url}"));
        }
        let pieces = download::start(url, self.headers()?).map_err(DownloadFailure::from)?;
        let bar = progress_bar(query);
        let start = Instant::now();
        let duration = |limit: Option<u64>| limit.map_or(Duration::MAX, Duration::from_secs);
        loop {
            let time_left = duration(self.max_time).saturating_sub(start.elapsed());
            if time_left.is_zero() {
                return Err(self.too_slow());
            }
            let piece = match pieces.recv_timeout(time_left.min(duration(self.timeout))) {
                Ok(piece) => piece?,
                Err(_) if start.elapsed() >= duration(self.max_time) => return Err(self.too_slow()),
                Err(_) => return Err(self.silent()),
            };
            match piece {
                DownloadPiece::Length(length) => bar.set_length(length),
                DownloadPiece::Data(data) => {
                    file.write_all(&data)
                        .map_err(|error| cannot_write(file.path(), error))?;
                    bar.inc(data.len() as u64);
                }
                DownloadPiece::End => return Ok(()),
            }
            if let Some(limit) = self.max_size
                && bar.position().max(bar.length().unwrap_or(0)) > limit
            {
                let reason = format!("larger than {limit} bytes (see DEBUGINFOD_MAXSIZE)");
                return Err(DownloadFailure::Unavailable(reason));
            }
        }
    }

    fn silent(&self) -> DownloadFailure {
        let seconds = self.timeout.unwrap_or_default();
        DownloadFailure::Lasting(format!("no answer in {seconds} s (see DEBUGINFOD_TIMEOUT)"))
    }

    fn too_slow(&self) -> DownloadFailure {
        let seconds = self.max_time.unwrap_or_default();
        DownloadFailure::Lasting(format!(
            "not complete in {seconds} s (see DEBUGINFOD_MAXTIME)"
        ))
    }

    /// The lines of the headers file that have the form `Name: value`.
    fn headers(&self) -> Result<Vec<HttpHeader>, DownloadFailure> {
        let Some(path) = &self.headers_file else {
            return Ok(Vec::new());
        };
        let text = fs::read_to_string(path).map_err(|error| {
            let path = path.display();
            DownloadFailure::Lasting(format!(
                "cannot read {path}: {error} (see DEBUGINFOD_HEADERS_FILE)"
            ))
        })?;
        let mut headers = Vec::new();
        for line in text.lines() {
            if let Some((name, value)) = line.split_once(':') {
                headers.push(HttpHeader {
                    name: name.trim().to_owned(),
                    value: value.trim().to_owned(),
                });
            }
        }
        Ok(headers)
    }
}

impl From<io::Error> for DownloadFailure {
    fn from(error: io::Error) -> DownloadFailure {
        if error.kind() == io::ErrorKind::NotFound {
            DownloadFailure::Unavailable("not there".to_owned())
        } else {
            DownloadFailure::Transient(error.to_string())
        }
    }
}

fn cannot_write(path: &Path, error: io::Error) -> DownloadFailure {
    DownloadFailure::Lasting(format!("cannot write to {}: {error}", path.display()))
}

impl Server {
    fn new(url: &str) -> Server {
        let scheme = if url.contains("://") { "" } else { "http://" };
        let url = url.trim_end_matches('/').trim_end_matches("/buildid");
        Server {
            url: format!("{scheme}{url}"),
            failure: OnceLock::new(),
        }
    }

    fn url_of(&self, query: &ArtifactQuery) -> String {
        let resource = match query.artifact {
            Artifact::DebugInfo => "debuginfo".to_owned(),
            Artifact::Source(path) if self.url.starts_with("file://") => format!("source{path}"),
            Artifact::Source(path) => format!("source{}", percent_encoded(path)),
        };
        format!("{}/buildid/{}/{resource}", self.url, hex(query.build_id))
    }
}

impl Artifact<'_> {
    /// As elfutils names it, in the folder of its build-id.
    fn name_in_cache(self) -> String {
        match self {
            Artifact::DebugInfo => "debuginfo".to_owned(),
            Artifact::Source(path) => {
                format!("source{}", path.replace('#', "#_").replace('/', "##"))
            }
        }
    }
}

fn path_setting(name: &str) -> Option<PathBuf> {
    env::var_os(name)
        .filter(|value| !value.is_empty())
        .map(PathBuf::from)
}

/// A number from the environment, where zero or less means none.
fn limit_setting(name: &str, default: Option<u64>) -> Option<u64> {
    match env::var(name).unwrap_or_default().trim().parse::<i64>() {
        Ok(number @ 1..) => Some(number as u64),
        Ok(_) => None,
        Err(_) => default,
    }
}

fn cache_folder() -> Option<PathBuf> {
    if let Some(given) = path_setting("DEBUGINFOD_CACHE_PATH") {
        return Some(given);
    }
    // elfutils keeps to its older folder wherever that exists.
    if let Some(home) = path_setting("HOME")
        && let older = home.join(".debuginfod_client_cache")
        && older.is_dir()
    {
        return Some(older);
    }
    Some(user_cache_folder()?.join("debuginfod_client"))
}

/// It is shown only on a terminal, but counts the bytes in any case.
fn progress_bar(query: &ArtifactQuery) -> ProgressBar {
    let style = ProgressStyle::with_template("{spinner} {msg} {wide_bar} {bytes}/{total_bytes}");
    let what = match query.artifact {
        Artifact::DebugInfo => "debug info",
        Artifact::Source(path) => path,
    };
    let module = query
        .module
        .file_name()
        .unwrap_or_default()
        .to_string_lossy();
    let bar = ProgressBar::no_length().with_finish(indicatif::ProgressFinish::AndClear);
    bar.set_style(style.unwrap_or_else(|_| ProgressStyle::default_bar()));
    bar.set_message(format!(
        "downloading {} for {}",
        what.escape_debug(),
        module.escape_debug()
    ));
    bar.enable_steady_tick(SPINNER_TICK);
    bar
}

fn percent_encoded(path: &str) -> String {
    let mut encoded = String::new();
    for byte in path.bytes() {
        if byte.is_ascii_alphanumeric() || b"/-._~".contains(&byte) {
            encoded.push(byte.into());
        } else {
            // Writing to a string cannot fail.
            let _ = write!(encoded, "%{byte:02X}");
        }
    }
    encoded
}
