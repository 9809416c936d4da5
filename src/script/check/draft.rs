//! The first step of checking: whole handlers and functions, while some types are still unknown.

use super::body::{BodyChecker, Locals};
use super::checker::Checker;
use super::declarations::InFile;
use super::points::{self, ExpandedPoint};
use super::types::TypeVar;
use crate::matcher::{CodePoint, Suffix};
use crate::script::diagnostic::Result;
use crate::script::find::Finder;
use crate::script::front::ast::Statement;
use crate::script::program::{FiresAt, Node, Operation};

/// A function, or the code of a handler.
pub struct DraftFunction {
    pub locals: Locals,
    pub body: Node,
    /// The type of its result. A handler has none.
    pub result: Option<TypeVar>,
    pub successor: Option<usize>,
}

pub struct DraftHandler<'a> {
    pub point: ExpandedPoint<'a>,
    pub draft: DraftFunction,
}

impl<'a> Checker<'a> {
    /// Checks each probe of a file, once for each point that it expands to.
    pub fn draft_handlers(
        &mut self,
        file: usize,
        finder: &mut Finder,
    ) -> Result<Vec<DraftHandler<'a>>> {
        let mut handlers = Vec::new();
        for probe in &self.files[file].probes {
            for point in points::expand(self, finder, file, &probe.points)? {
                let draft = self.draft_handler(
                    &point,
                    InFile {
                        file,
                        item: &probe.body,
                    },
                )?;
                handlers.push(DraftHandler { point, draft });
            }
        }
        Ok(handlers)
    }

    /// Checks the called functions that are not in `drafts` yet, and all that those call.
    pub fn draft_called_functions(&mut self, drafts: &mut Vec<DraftFunction>) -> Result<()> {
        while drafts.len() < self.signatures.len() {
            drafts.push(self.draft_function(drafts.len())?);
        }
        Ok(())
    }

    /// The body is a block of these parts: one that tests the point's conditions, each prologue,
    /// the probe's own statements, and each epilogue.
    fn draft_handler(
        &mut self,
        point: &ExpandedPoint<'a>,
        own: InFile<&'a Statement>,
    ) -> Result<DraftFunction> {
        let mut body = BodyChecker::new(self, own.file, None);
        let mut tests = Vec::new();
        for condition in &point.conditions {
            body.file = condition.file;
            tests.push(body.condition(&condition.item)?);
        }
        let mut parts = vec![Node::new(Operation::Block, tests, point.span)];
        for part in point.prologues.iter().chain([&own]).chain(&point.epilogues) {
            body.file = part.file;
            parts.push(body.statement(part.item)?);
        }
        if point.events.iter().all(is_plt_return) {
            parts[0].operands.extend(body.implicit_retval()?);
        }
        Ok(DraftFunction {
            locals: body.locals,
            body: Node::new(Operation::Block, parts, point.span),
            result: None,
            successor: None,
        })
    }

    fn draft_function(&mut self, index: usize) -> Result<DraftFunction> {
        let signature = self.signatures[index].clone();
        let mut body = BodyChecker::new(self, signature.file, Some(signature.result));
        for (parameter, ty) in signature
            .declared
            .parameters
            .iter()
            .zip(signature.parameters)
        {
            body.declare_parameter(&parameter.name, ty)?;
        }
        let node = body.statement(&signature.declared.body)?;
        Ok(DraftFunction {
            locals: body.locals,
            body: node,
            result: Some(signature.result),
            successor: signature.successor,
        })
    }
}

fn is_plt_return(when: &FiresAt) -> bool {
    let FiresAt::Process(matched) = when else {
        return false;
    };
    matches!(
        matched.code(),
        Some(CodePoint::Plt {
            suffix: Suffix::Return,
            ..
        })
    )
}
