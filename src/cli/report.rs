//! What `diff` and `why` share: the flags that shape a report, and its delivery.

use crate::base::{check_output, create_output, print_json};
use crate::diff::Options;
use crate::diff::html;
use crate::trace::Trace;
use std::io::{self, Write};
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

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
    #[error("cannot write {}: {source}", path.display())]
    Page { path: PathBuf, source: io::Error },
    #[error("--html {} would write over a file that is compared; choose another name", .0.display())]
    PageIsInput(PathBuf),
    #[error("--html {} would write over a trace; choose another name", .0.display())]
    PageIsTrace(PathBuf),
}

impl ReportArgs {
    pub fn options(&self) -> Options {
        Options {
            show_noise: self.show_noise,
            show_secrets: self.show_secrets,
            ..Options::default()
        }
    }

    /// Refuses a page that cannot or must not be written, so that no work is done in vain. It changes
    /// nothing.
    pub fn check<'p>(&self, inputs: impl IntoIterator<Item = &'p PathBuf>) -> Result<(), Error> {
        let Some(path) = &self.html else {
            return Ok(());
        };
        let identity = |path: &Path| {
            path.metadata()
                .ok()
                .filter(|it| it.is_file())
                .map(|it| (it.dev(), it.ino()))
        };
        if let Some(page) = identity(path) {
            if inputs
                .into_iter()
                .any(|input| identity(input) == Some(page))
            {
                return Err(Error::PageIsInput(path.clone()));
            }
            if Trace::is_at(path) {
                return Err(Error::PageIsTrace(path.clone()));
            }
        }
        check_output(path).map_err(|source| Error::Page {
            path: path.clone(),
            source,
        })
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
            print_json(&mut out, as_json)
        } else {
            as_text(&mut out)
        };
        let written = written.and_then(|()| out.flush());
        if let Some(path) = &self.html {
            let saved =
                create_output(path).and_then(|mut file| file.write_all(page.text().as_bytes()));
            saved.map_err(|source| Error::Page {
                path: path.clone(),
                source,
            })?;
        }
        match written {
            Err(error) if error.kind() != io::ErrorKind::BrokenPipe => Err(Error::Write(error)),
            _ => Ok(u8::from(page.report.diverged)),
        }
    }
}
