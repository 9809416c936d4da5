//! What `diff` and `why` share: the flags that shape a report, and its delivery.

use crate::diff::Options;
use crate::diff::html;
use std::io::{self, Write};
use std::path::PathBuf;

/// The exit status beside 0 for runs that agree and 1 for runs that diverge.
pub const TROUBLE: u8 = 2;

#[derive(clap::Args)]
pub struct ReportArgs {
    /// Print the report as one JSON object
    #[arg(long)]
    json: bool,
    /// Also write a page that shows both runs side by side
    #[arg(long, value_name = "FILE")]
    html: Option<PathBuf>,
    /// List what was set aside as noise, and why
    #[arg(long)]
    show_noise: bool,
    /// Show the values of variables that look like secrets
    #[arg(long)]
    show_secrets: bool,
}

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("cannot write the report: {0}")]
    Write(io::Error),
    #[error(transparent)]
    Page(#[from] html::WriteError),
}

impl ReportArgs {
    pub fn options(&self) -> Options {
        Options {
            show_noise: self.show_noise,
            show_secrets: self.show_secrets,
            ..Options::default()
        }
    }

    /// Prints the report and saves the page; a failure of one does not lose the other. Returns the
    /// exit status.
    pub fn deliver(
        &self,
        page: &html::HtmlPage,
        as_json: &impl serde::Serialize,
        as_text: impl FnOnce(&mut dyn Write) -> io::Result<()>,
    ) -> Result<u8, Error> {
        let mut out = io::BufWriter::new(anstream::stdout().lock());
        let written = if self.json {
            write_json(&mut out, as_json)
        } else {
            as_text(&mut out)
        };
        let written = written.and_then(|()| out.flush());
        if let Some(path) = &self.html {
            page.save(path)?;
        }
        match written {
            Err(error) if error.kind() != io::ErrorKind::BrokenPipe => Err(Error::Write(error)),
            _ => Ok(u8::from(page.report.diverged)),
        }
    }
}

fn write_json(out: &mut impl Write, report: &impl serde::Serialize) -> io::Result<()> {
    serde_json::to_writer(&mut *out, report)?;
    writeln!(out)
}
