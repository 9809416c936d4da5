//! The flags of the word view, which are `wdiff`'s where it has them.

use regex::Regex;

#[derive(clap::Args, Clone, Default)]
#[group(id = "word-flags")]
#[command(next_help_heading = "Word view (the default for text logs)")]
pub struct WordFlags {
    /// Compare word by word, and mark [-what went-] and {+what came+}
    #[arg(long)]
    pub words: bool,
    /// Leave out words that only the good run has
    #[arg(short = '1', long)]
    pub no_deleted: bool,
    /// Leave out words that only the bad run has
    #[arg(short = '2', long)]
    pub no_inserted: bool,
    /// Leave out words that both have
    #[arg(short = '3', long)]
    pub no_common: bool,
    /// Take upper and lower case to be the same
    #[arg(short = 'i', long)]
    pub ignore_case: bool,
    /// End with counts of common, deleted, inserted and changed words
    #[arg(short = 's', long)]
    pub statistics: bool,
    /// Close the marks at the end of each line, and open them again on the next
    #[arg(short = 'n', long)]
    pub avoid_wraps: bool,
    /// Write this in place of [-
    #[arg(short = 'w', long, value_name = "TEXT", allow_hyphen_values = true)]
    pub start_delete: Option<String>,
    /// Write this in place of -]
    #[arg(short = 'x', long, value_name = "TEXT", allow_hyphen_values = true)]
    pub end_delete: Option<String>,
    /// Write this in place of {+
    #[arg(short = 'y', long, value_name = "TEXT", allow_hyphen_values = true)]
    pub start_insert: Option<String>,
    /// Write this in place of +}
    #[arg(short = 'z', long, value_name = "TEXT", allow_hyphen_values = true)]
    pub end_insert: Option<String>,
    /// Also take all text that matches this to be the same; may be repeated
    #[arg(long, value_name = "REGEX", allow_hyphen_values = true)]
    pub mask: Vec<Regex>,
    /// Do not mask pids and addresses
    #[arg(long)]
    pub no_mask: bool,
}

impl WordFlags {
    /// Whether a flag asks for the word view of two traces.
    pub fn is_given(&self) -> bool {
        let switches = [
            self.words,
            self.no_deleted,
            self.no_inserted,
            self.no_common,
            self.ignore_case,
            self.statistics,
            self.avoid_wraps,
        ];
        let marks = [
            &self.start_delete,
            &self.end_delete,
            &self.start_insert,
            &self.end_insert,
        ];
        switches.contains(&true) || marks.iter().any(|mark| mark.is_some()) || !self.mask.is_empty()
    }
}
