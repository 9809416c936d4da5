//! Tokens to probe points. Braces are multiplied out here, so `a.{b,c}` gives `a.b` and `a.c`.

use super::lexer::TokenKind;
use super::parser::StapParser;
use crate::matcher::{Argument, Component, MAX_COMPONENTS, MAX_POINTS};
use crate::script::diagnostic::{Diagnostic, Result, Span};
use crate::script::front::ast::Point;
use crate::script::value::ScriptValue;
use std::{ffi::OsStr, os::unix::ffi::OsStrExt, rc::Rc};

/// What all the braces of a file may multiply out to. Each pair can double the size of a point.
const MAX_COPIED_BYTES: usize = 64 << 20;

impl StapParser<'_> {
    /// A list of points, with commas between.
    pub(super) fn points(&mut self) -> Result<Vec<Point>> {
        Ok(self.list(Self::point)?.into_iter().flatten().collect())
    }

    /// One point as it is written, which its braces can make several.
    fn point(&mut self) -> Result<Vec<Point>> {
        let start = self.peek().span;
        let mut points = vec![Point {
            components: Vec::new(),
            optional: false,
            sufficient: false,
            condition: None,
            span: start,
        }];
        loop {
            self.extend_points(&mut points)?;
            if points
                .iter()
                .any(|point| point.components.len() > MAX_COMPONENTS)
            {
                return Err(Diagnostic::parse(
                    start,
                    format!("a probe point has at most {MAX_COMPONENTS} components"),
                ));
            }
            if !self.take(".") {
                break;
            }
        }
        let span = self.since(start);
        let sufficient = self.take("!");
        let optional = sufficient || self.take("?");
        let mut condition = None;
        if self.take("if") {
            condition = Some(Rc::new(self.parenthesised()?));
        }
        for point in &mut points {
            point.span = span;
            point.optional |= optional;
            point.condition = condition.clone();
        }
        if let Some(last) = points.last_mut() {
            last.sufficient |= sufficient;
        }
        Ok(points)
    }

    /// Adds the next component to each point, or each of the alternatives in braces.
    fn extend_points(&mut self, points: &mut Vec<Point>) -> Result<()> {
        let opening = self.peek().span;
        if !self.take("{") {
            let component = self.component()?;
            self.copy((points.len() - 1) * component.bytes(), opening)?;
            for point in points {
                point.components.push(component.clone());
            }
            return Ok(());
        }
        let tails = self.nested(Self::points)?;
        self.expect("}")?;
        if points.len() * tails.len() > MAX_POINTS {
            return Err(Diagnostic::parse(
                opening,
                format!("these braces give more than {MAX_POINTS} probe points"),
            ));
        }
        if let Some(condition) = tails.iter().find_map(|tail| tail.condition.as_ref()) {
            return Err(
                Diagnostic::parse(condition.span, "a condition cannot be inside braces")
                    .help("put it after the `}`"),
            );
        }
        let bytes = |points: &[Point]| {
            points
                .iter()
                .flat_map(|point| &point.components)
                .map(Component::bytes)
                .sum::<usize>()
        };
        self.copy(
            bytes(points) * tails.len() + bytes(&tails) * points.len(),
            opening,
        )?;
        for head in std::mem::take(points) {
            for tail in &tails {
                points.push(Point {
                    components: [&head.components[..], &tail.components].concat(),
                    optional: head.optional || tail.optional,
                    ..tail.clone()
                });
            }
        }
        Ok(())
    }

    /// Counts bytes that are about to be copied, and fails once there are too many.
    fn copy(&mut self, bytes: usize, span: Span) -> Result<()> {
        self.copied_bytes += bytes;
        if self.copied_bytes > MAX_COPIED_BYTES {
            let message = format!(
                "the script's braces give more than {} MiB of probe points",
                MAX_COPIED_BYTES >> 20
            );
            return Err(Diagnostic::parse(span, message).help("use wildcards"));
        }
        Ok(())
    }

    fn component(&mut self) -> Result<Component> {
        // A name with wildcards is several tokens that touch.
        let mut name = String::new();
        let mut end = self.peek().span.start;
        while self.peek().span.start == end {
            match &self.peek().kind {
                TokenKind::Word(word) => name += word,
                TokenKind::Operator("*") => name.push('*'),
                _ => break,
            }
            end = self.advance().span.end;
        }
        if name.is_empty() || name.starts_with('@') {
            return Err(self
                .expected("a probe point")
                .help("such as `begin` or `process(\"ls\").function(\"main\")`"));
        }
        let mut argument = None;
        if self.take("(") {
            argument = Some(match self.literal()? {
                ScriptValue::Long(number) => Argument::Number(number),
                ScriptValue::Text(text) => Argument::Text(OsStr::from_bytes(&text).into()),
            });
            self.expect(")")?;
        }
        Ok(Component { name, argument })
    }
}
