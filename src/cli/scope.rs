//! The flags by which `diff` and `view` choose what of their traces is compared.

use super::common::glob_parser;
use crate::diff::{CallError, NamedCalls, Options};
use crate::matcher::CodeScope;
use crate::show::{EventFilter, FilePattern};
use crate::trace::Trace;
use crate::{base::Pair, matcher::Glob};

#[derive(clap::Args)]
#[command(next_help_heading = "What is compared")]
pub struct ScopeArgs {
    /// Compare two calls of a function in one trace: the I-th, which went well, and the J-th
    #[arg(long, value_name = "FUNCTION:I,J")]
    pub call: Option<NamedCalls>,
    /// Only these functions
    #[arg(long, value_name = "GLOB", value_parser = glob_parser())]
    function: Vec<String>,
    /// Only these source files
    #[arg(long, value_name = "GLOB", value_parser = glob_parser())]
    file: Vec<String>,
    /// Leave out these functions or source files
    #[arg(long, value_name = "GLOB", value_parser = glob_parser())]
    exclude: Vec<String>,
}

#[derive(Debug, thiserror::Error)]
pub enum ScopeError {
    #[error(transparent)]
    Call(#[from] CallError),
    #[error("nothing is left to compare: {0}")]
    Empty(String),
}

impl ScopeArgs {
    pub fn is_given(&self) -> bool {
        self.call.is_some() || !self.scope().is_everything()
    }

    fn scope(&self) -> CodeScope {
        CodeScope::new(&self.file, &self.function, &self.exclude)
    }

    /// Adds the flags to the options for these traces. Returns a warning for each pattern that matches in
    /// neither of them.
    pub fn apply(
        &self,
        traces: Pair<&Trace>,
        options: &mut Options,
    ) -> Result<Vec<String>, ScopeError> {
        options.scope = self.scope();
        if let Some(calls) = &self.call {
            options.calls = Some(calls.find(traces.good)?);
        }
        if options.scope.is_everything() {
            return Ok(Vec::new());
        }
        let probes = || {
            traces
                .into_iter()
                .flat_map(|trace| trace.sites())
                .flat_map(|site| &site.probes)
        };
        let mut warnings = Vec::new();
        let functions = self
            .function
            .iter()
            .map(|text| (vec![Glob::new(text)], Vec::new()));
        let files = self
            .file
            .iter()
            .map(|text| (Vec::new(), vec![FilePattern::whole(text)]));
        for (functions, files) in functions.chain(files) {
            let filter = EventFilter {
                functions,
                files,
                ..EventFilter::default()
            };
            if !probes().any(|probe| filter.accepts(probe)) {
                warnings.extend(filter.explain_no_match(traces.bad));
            }
        }
        for text in &self.exclude {
            let alone = CodeScope::new(&[], &[], std::slice::from_ref(text));
            if !probes().any(|probe| alone.excludes(&probe.file, &probe.function)) {
                warnings.push(format!(
                    "--exclude '{text}' names no function and no source file that ran"
                ));
            }
        }
        if !probes().any(|probe| options.scope.contains(&probe.file, &probe.function)) {
            let reason = warnings.into_iter().next();
            return Err(ScopeError::Empty(
                reason.unwrap_or_else(|| "no line passes all of the flags".into()),
            ));
        }
        Ok(warnings)
    }
}
