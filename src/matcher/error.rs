//! Why a probe point cannot be read.

use super::near::nearest_names;

#[derive(Debug, thiserror::Error)]
pub enum PointError {
    #[error("cannot read the probe point `{text}`: expected {expected} at column {column}")]
    Syntax {
        text: String,
        column: usize,
        expected: &'static str,
    },
    #[error(
        "the braces stand for more than {points} probe points or nest more than {nesting} deep; use wildcards"
    )]
    TooLarge { points: usize, nesting: usize },
    #[error("a probe point has at most {components} components")]
    TooLong { components: usize },
    #[error("cannot read \"{text}\" as FUNCTION@FILE:LINE: {reason}")]
    Spec { text: String, reason: &'static str },
    #[error(
        "`{found}` is not a point in a process; write one such as process(\"NAME\").function(\"main\")"
    )]
    NotProcess { found: String },
    #[error("`{component}` takes {wanted}")]
    Argument {
        component: String,
        wanted: &'static str,
    },
    #[error("`.{found}` cannot follow `{after}`; {}", advice(found, choices))]
    Unknown {
        after: String,
        found: String,
        choices: Vec<&'static str>,
    },
    #[error("`{point}` is not a whole probe point; add one of .{}", choices.join(", ."))]
    Incomplete {
        point: String,
        choices: Vec<&'static str>,
    },
}

fn advice(found: &str, choices: &[&str]) -> String {
    match nearest_names(found, choices).first() {
        Some(nearest) => format!("did you mean `.{nearest}`?"),
        None if choices.is_empty() => "the point ends there".to_owned(),
        None => format!("the choices are .{}", choices.join(", .")),
    }
}
