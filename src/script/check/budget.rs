//! A bound on the size of a checked script.
//!
//! A handler is checked once for each of its points, and gets a copy of a function for each call,
//! so a short text can stand for more than any machine holds. The unit is one node of the checked
//! script.

use crate::script::diagnostic::{Diagnostic, Result, Span};

/// Far more than any real script has, and few enough to be refused before memory runs out.
const MAX_NODES: usize = 8 << 20;

/// What other things count as, in nodes, by their memory or by the time to make them.
pub const POINT: usize = 16;
pub const READ: usize = 16;
pub const INLINE: usize = 64;
pub const REGEX: usize = 8192;
pub const LISTED_PROBE: usize = 8;
/// How much text that is copied counts as one node.
pub const BYTES_PER_NODE: usize = 16;
/// How many aliases, members or translators that are searched count as one node.
pub const SEARCHED_PER_NODE: usize = 32;

#[derive(Default)]
pub struct Budget {
    spent: usize,
}

impl Budget {
    /// Counts so many nodes for the code at `span`, and fails once there are too many.
    pub fn spend(&mut self, nodes: usize, span: Span) -> Result<()> {
        self.spent += nodes;
        if self.spent > MAX_NODES {
            let error = Diagnostic::semantic(
                span,
                format!("the script comes to more than {MAX_NODES} operations"),
            );
            return Err(error.help(
                "a handler counts once for each point that it lists, and a function for each \
                 call; use wildcards",
            ));
        }
        Ok(())
    }
}
