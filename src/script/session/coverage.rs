//! Notices a run in which none of the script's `process` probes could ever have fired.
//!
//! A probe that was armed and never hit is a result. A probe that was never armed is not, though
//! the script's output looks the same. So such a run says why. It also fails, unless it was ended
//! early, when the process that it was waiting for may simply not have come yet.

use crate::script::program::{FiresAt, ProbeHandler};
use crate::trace::Service;

/// Why a script traced nothing.
#[derive(Debug, thiserror::Error)]
pub enum NothingTraced {
    #[error("nothing was traced: {reason}")]
    NoPlaces { reason: String },
    #[error("nothing was traced: no site could be probed: {reasons}")]
    AllSitesSkipped { reasons: String },
    #[error(
        "nothing was traced: neither the command nor its descendants ran the program, or loaded \
         the library, of `{point}`; leave out -c to probe it in any process"
    )]
    NotUnderCommand { point: String },
}

#[derive(Default)]
pub struct ProbeCoverage {
    /// How many sites the engine was asked to arm for the script's handlers.
    pub sites: u64,
    /// The engine has delivered a hit.
    pub has_hits: bool,
    /// A probe that needs no site, such as `process.syscall`, has applied to a traced process.
    pub has_siteless_match: bool,
    /// Why the first module that a probe point named had no places for it.
    pub first_failure: Option<String>,
}

/// What a run amounted to.
pub enum CoverageVerdict {
    /// Something was probed, or the script has no `process` probe.
    Covered,
    /// The run was ended before any process matched. This is the first point that was waiting.
    NoMatchYet {
        point: String,
    },
    Failed(NothingTraced),
}

impl ProbeCoverage {
    /// `command_has_ended` is set if there was a `-c`, and it ran to its end.
    pub fn verdict(
        &self,
        handlers: &[ProbeHandler],
        service: &Service,
        command_has_ended: bool,
    ) -> CoverageVerdict {
        let Some(first) = handlers
            .iter()
            .find(|handler| handler.matched_point().is_some())
        else {
            return CoverageVerdict::Covered;
        };
        let takes_samples = handlers
            .iter()
            .any(|handler| matches!(handler.when, FiresAt::Profile { .. }));
        let skipped: u64 = service.skipped.values().sum();
        if self.has_hits || self.has_siteless_match || takes_samples || self.sites > skipped {
            return CoverageVerdict::Covered;
        }
        if self.sites > 0 {
            let reasons: Vec<&str> = service.skipped.keys().map(String::as_str).collect();
            let reasons = reasons.join("; ");
            return CoverageVerdict::Failed(NothingTraced::AllSitesSkipped { reasons });
        }
        if let Some(reason) = self.first_failure.clone() {
            return CoverageVerdict::Failed(NothingTraced::NoPlaces { reason });
        }
        let point = first.point.clone();
        if command_has_ended {
            return CoverageVerdict::Failed(NothingTraced::NotUnderCommand { point });
        }
        CoverageVerdict::NoMatchYet { point }
    }
}
