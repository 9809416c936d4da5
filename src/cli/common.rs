//! The flags that every command takes, and how failures are reported.

use crate::base::stderr;
use crate::dwarf::{Loader, Search};
use clap::builder::{OsStringValueParser, TypedValueParser};
use std::ffi::{OsStr, OsString};
use std::{fmt::Display, io, os::unix::ffi::OsStrExt, path::PathBuf, time::Duration};

/// Times are multiplied and added to the clock, which must not overflow. This is over 100 years.
const LONGEST_TIME: Duration = Duration::from_secs(u32::MAX as u64);

#[derive(clap::Args)]
#[command(next_help_heading = "Common options")]
pub struct Common {
    /// When to use colour; NO_COLOR turns `auto` off
    #[arg(long, global = true, value_name = "WHEN", default_value = "auto")]
    pub color: clap::ColorChoice,
    /// Also look for debug files here
    #[arg(long, global = true, value_name = "DIR")]
    pub debug_dir: Vec<PathBuf>,
    /// Also look for source files here
    #[arg(long, global = true, value_name = "DIR")]
    pub source_dir: Vec<PathBuf>,
    /// Find sources that were compiled under OLD in NEW
    #[arg(long, global = true, value_name = "OLD=NEW", value_parser = OsStringValueParser::new().try_map(prefix_map))]
    pub source_map: Vec<(PathBuf, PathBuf)>,
}

impl Common {
    /// Decides for every `anstream` stream, so commands write their colours without asking.
    pub fn choose_colour(&self) {
        match self.color {
            clap::ColorChoice::Auto => anstream::ColorChoice::Auto,
            clap::ColorChoice::Always => anstream::ColorChoice::Always,
            clap::ColorChoice::Never => anstream::ColorChoice::Never,
        }
        .write_global();
    }

    pub fn loader(&self) -> Loader {
        Loader::new(Search {
            debug_dirs: self.debug_dir.clone(),
            source_dirs: self.source_dir.clone(),
            prefix_maps: self.source_map.clone(),
        })
    }
}

fn prefix_map(text: OsString) -> Result<(PathBuf, PathBuf), &'static str> {
    let bytes = text.as_bytes();
    let at = memchr::memchr(b'=', bytes)
        .ok_or("write it as OLD=NEW, such as /build/pkg=/usr/src/pkg")?;
    Ok((
        OsStr::from_bytes(&bytes[..at]).into(),
        OsStr::from_bytes(&bytes[at + 1..]).into(),
    ))
}

/// For a pattern. Bytes that are not UTF-8 are replaced, as they are in the names that it is
/// matched against.
pub fn glob_parser() -> impl TypedValueParser<Value = String> {
    OsStringValueParser::new().map(|text| text.to_string_lossy().into_owned())
}

/// For probe points. Bytes that are not UTF-8 become the octal escapes that stand for them.
pub fn point_parser() -> impl TypedValueParser<Value = String> {
    OsStringValueParser::new().map(|bytes| {
        let mut text = String::new();
        for chunk in bytes.as_bytes().utf8_chunks() {
            text += chunk.valid();
            for byte in chunk.invalid() {
                text += &format!("\\{byte:o}");
            }
        }
        text
    })
}

/// For a length of time in seconds, which may be 0.
pub fn seconds(text: &str) -> Result<Duration, &'static str> {
    if let Ok(number) = text.parse()
        && let Ok(duration) = Duration::try_from_secs_f64(number)
    {
        return Ok(duration.min(LONGEST_TIME));
    }
    Err("write a number of seconds, such as 5 or 0.5")
}

/// The same as `seconds`, where 0 would make no sense.
pub fn positive_seconds(text: &str) -> Result<Duration, &'static str> {
    match seconds(text) {
        Ok(duration) if !duration.is_zero() => Ok(duration),
        _ => Err("write a number of seconds above 0, such as 2.5"),
    }
}

/// For a percentage, with or without its sign.
pub fn percent(text: &str) -> Result<f64, &'static str> {
    match text.trim_end_matches('%').parse() {
        Ok(number) if number > 0.0 && number <= 100.0 => Ok(number),
        _ => Err("write a percentage above 0 and up to 100, such as 5 or 0.5"),
    }
}

/// The status of a command whose only work was to print. A reader that has gone wants no more.
pub fn printed(result: io::Result<()>, failure: u8) -> u8 {
    match result {
        Err(error) if error.kind() != io::ErrorKind::BrokenPipe => {
            fail(format_args!("cannot write the output: {error}"), failure)
        }
        _ => 0,
    }
}

/// Reports an error on stderr, and returns `status`.
pub fn fail(error: impl Display, status: u8) -> u8 {
    stderr::error(error);
    status
}
