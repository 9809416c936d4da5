//! A checked expression of D.

use super::types::CTypeId;
use crate::script::builtins::{self, Builtin};
use crate::script::diagnostic::Span;
use crate::script::program::Node;

#[derive(Clone)]
pub struct DValue {
    pub node: Node,
    pub ty: CTypeId,
    /// It is the result of `xlate`, by the translator with this index. The node then gives that
    /// translator's input, and a member is worked out when it is asked for.
    pub translator: Option<usize>,
}

impl DValue {
    pub fn new(node: Node, ty: CTypeId) -> DValue {
        DValue {
            node,
            ty,
            translator: None,
        }
    }

    pub fn number(number: i64, ty: CTypeId, span: Span) -> DValue {
        DValue::new(Node::constant(number, span), ty)
    }

    pub fn span(&self) -> Span {
        self.node.span
    }
}

/// Calls one of SystemTap's built-ins that D needs too.
pub fn call_shared(name: &str, operands: Vec<Node>, span: Span) -> Node {
    let mut entries = builtins::named(name);
    let fits = |entry: &&Builtin| entry.parameters().count() == operands.len();
    let builtin = entries.find(fits).expect("the tables have it");
    Node::call(builtin, operands, span)
}
