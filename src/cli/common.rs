//! The flags that every command takes, and how failures are reported.

use crate::dwarf::{Loader, Search};
use owo_colors::OwoColorize;
use std::{fmt::Display, io::Write, path::PathBuf};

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
    #[arg(long, global = true, value_name = "OLD=NEW", value_parser = prefix_map)]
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

fn prefix_map(text: &str) -> Result<(PathBuf, PathBuf), &'static str> {
    let (old, new) = text.split_once('=').ok_or("write it as OLD=NEW, such as /build/pkg=/usr/src/pkg")?;
    Ok((old.into(), new.into()))
}

/// Reports an error on stderr, and returns `status`.
pub fn fail(error: impl Display, status: u8) -> u8 {
    // There is nowhere to report a failure to print.
    let _ = writeln!(anstream::stderr(), "{} {error}", "stepdiff:".red().bold());
    status
}
