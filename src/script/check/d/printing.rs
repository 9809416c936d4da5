//! Checking the actions that take values of any type: `trace`, `print`, `printf` and `printa`.

use super::call::{entry_for, usage};
use super::checker::DChecker;
use super::nodes::DValue;
use super::types::CTypeId;
use crate::script::diagnostic::{Diagnostic, Result, Span};
use crate::script::dtrace::{DFormat, DPiece, DatumKind};
use crate::script::front::ast::Identifier;
use crate::script::front::d::ast::{DExpr, DExprKind};
use crate::script::program::{Node, Operation};
use crate::script::value::ScriptValue;

impl DChecker<'_> {
    /// Any action, as a statement.
    pub fn action(&mut self, name: &Identifier, arguments: &[DExpr], span: Span) -> Result<Node> {
        let operands = match (&*name.text, arguments) {
            ("trace", [value]) => {
                let value = self.value(value)?;
                return self.trace(value);
            }
            ("print", [pointer]) => self.print(pointer)?,
            ("printf", [format, values @ ..]) => self.printf(format, values)?,
            ("printa", [first, rest @ ..]) => self.printa(first, rest)?,
            ("trace", _) => return Err(usage(name, "trace(value)")),
            ("print", _) => return Err(usage(name, "print(pointer)")),
            ("printf", _) => return Err(usage(name, "printf(\"format\", values...)")),
            ("printa", _) => return Err(usage(name, "printa(\"format\"?, @aggregations...)")),
            _ => return Ok(self.call(name, arguments, span)?.node),
        };
        Ok(Node::call(
            entry_for(name, arguments.len())?,
            operands,
            span,
        ))
    }

    pub fn trace(&mut self, value: DValue) -> Result<Node> {
        let span = value.span();
        let value = self.without_array(value)?;
        let kind = self
            .types
            .datum_kind(value.ty)
            .ok_or_else(|| self.mismatch(&value, "a value"))?;
        self.program.datums.push(kind);
        let operands = vec![
            Node::constant(self.program.datums.len() - 1, span),
            value.node,
        ];
        Ok(Node::call(
            entry_for(
                &Identifier {
                    text: "trace".into(),
                    span,
                },
                1,
            )?,
            operands,
            span,
        ))
    }

    fn print(&mut self, pointer: &DExpr) -> Result<Vec<Node>> {
        let span = pointer.span;
        let pointer = self.value(pointer)?;
        let Some(ty) = self
            .types
            .pointee(pointer.ty)
            .filter(|_| pointer.translator.is_none())
        else {
            return Err(self
                .mismatch(&pointer, "a pointer")
                .help("`trace` prints any value"));
        };
        let size = self
            .size_of(ty, span)?
            .min(self.program.options.print_size as u64);
        if size == 0 {
            return Err(Diagnostic::semantic(
                span,
                "what this points to has no bytes",
            ));
        }
        let mut layouts = Default::default();
        self.program
            .layouts
            .push(self.types.layout(ty, &mut layouts));
        self.budget.spend(layouts.len(), span)?;
        Ok(vec![
            pointer.node,
            Node::constant(size, span),
            Node::constant(self.program.layouts.len() - 1, span),
        ])
    }

    fn format(&mut self, expr: &DExpr) -> Result<DFormat> {
        // A literal is not cut to `strsize` here.
        let text = match &expr.kind {
            DExprKind::Text(text) => text.clone(),
            _ => match self.value(expr)?.node.op {
                Operation::Const(ScriptValue::Text(text)) => text,
                _ => {
                    return Err(Diagnostic::semantic(
                        expr.span,
                        "a format must be a string literal",
                    )
                    .help("`trace(s)` prints any string"));
                }
            },
        };
        if text.is_empty() {
            return Err(Diagnostic::semantic(expr.span, "this format is empty"));
        }
        self.budget.spend(text.len(), expr.span)?;
        DFormat::parse(&text).map_err(|why| {
            let help =
                "there are %d %i %u %o %x %X %p %c %s %S %a %A %k %Y %T %e %f %g, and %% for a `%`";
            Diagnostic::semantic(expr.span, why).help(help)
        })
    }

    fn add_format(&mut self, format: DFormat, span: Span) -> Node {
        self.program.formats.push(format);
        Node::constant(self.program.formats.len() - 1, span)
    }

    fn printf(&mut self, written: &DExpr, values: &[DExpr]) -> Result<Vec<Node>> {
        let mut format = self.format(written)?;
        let mut values = values.iter();
        let mut next = || {
            let error = || {
                Diagnostic::semantic(
                    written.span,
                    "this format takes more values than it is given",
                )
            };
            values
                .next()
                .ok_or_else(|| error().help("give one value for each `%` and each `*`"))
        };
        let mut operands = Vec::new();
        for piece in &mut format.0 {
            let DPiece::Conversion(conversion) = piece else {
                continue;
            };
            if conversion.is_aggregate {
                return Err(Diagnostic::semantic(
                    written.span,
                    "only `printa` takes a conversion with `@`",
                ));
            }
            for _ in 1..conversion.directive.value_types().len() {
                operands.push(self.integer(next()?)?.node);
            }
            let mut value = self.value(next()?)?;
            let letter = conversion.directive.conversion;
            if matches!(letter, b's' | b'S') && self.is_string_like(&value) {
                value = DValue::new(self.string_of(value)?, CTypeId::STRING);
            } else if matches!(letter, b'a' | b'A') && self.types.scalar(value.ty).is_some() {
                let uaddr = entry_for(
                    &Identifier {
                        text: "uaddr".into(),
                        span: written.span,
                    },
                    1,
                )?;
                value = DValue::new(
                    Node::call(uaddr, vec![value.node], written.span),
                    self.types.of_signature("symbol"),
                );
            } else if self.types.is_array(value.ty)
                || letter == b'p' && self.types.is_string(value.ty)
            {
                value = self.cast(value, CTypeId::UNSIGNED_LONG, written.span)?;
            }
            let kind = self
                .types
                .datum_kind(value.ty)
                .filter(|_| value.translator.is_none());
            conversion.datum = kind.unwrap_or(DatumKind::Bytes);
            if let Some(wanted) = conversion.mismatch(conversion.datum) {
                let error =
                    self.mismatch(&value, &format!("{wanted} for `%{}`", char::from(letter)));
                return Err(if letter == b's' {
                    error.help("`copyinstr(address)` reads a string of the process")
                } else {
                    error
                });
            }
            operands.push(value.node);
        }
        if let Some(extra) = values.next() {
            return Err(Diagnostic::semantic(
                extra.span,
                "the format has no conversion for this value",
            ));
        }
        operands.insert(0, self.add_format(format, written.span));
        Ok(operands)
    }

    fn printa(&mut self, first: &DExpr, rest: &[DExpr]) -> Result<Vec<Node>> {
        let span = first.span;
        let has_format = !matches!(first.kind, DExprKind::Aggregation(_)) && !rest.is_empty();
        let mut operands = vec![Node::constant(-1, span)];
        let mut keys: Option<Vec<DatumKind>> = None;
        for expr in std::iter::once(first)
            .chain(rest)
            .skip(usize::from(has_format))
        {
            let index = self.aggregation_named(expr)?.index;
            let own = &self.program.aggregations[index].keys;
            let kinds =
                |keys: &[DatumKind]| keys.iter().map(std::mem::discriminant).collect::<Vec<_>>();
            if kinds(keys.get_or_insert(own.clone())) != kinds(own) {
                return Err(Diagnostic::semantic(
                    expr.span,
                    "aggregations that are printed together need keys of the same types",
                ));
            }
            operands.push(Node::constant(index, span));
        }
        if !has_format {
            return Ok(operands);
        }
        let mut format = self.format(first)?;
        let mut keys = keys.unwrap_or_default().into_iter();
        for piece in &mut format.0 {
            let DPiece::Conversion(conversion) = piece else {
                continue;
            };
            let letter = char::from(conversion.directive.conversion);
            let mut next_key = || {
                let error =
                    || Diagnostic::semantic(span, format!("there is no key left for `%{letter}`"));
                keys.next()
                    .ok_or_else(|| error().help(format!("`%@{letter}` prints the value")))
            };
            for _ in 1..conversion.directive.value_types().len() {
                if !matches!(next_key()?, DatumKind::Integer { .. }) {
                    return Err(Diagnostic::semantic(
                        span,
                        "the key that a `*` takes must be an integer",
                    ));
                }
            }
            if !conversion.is_aggregate {
                conversion.datum = next_key()?;
            }
            if let Some(wanted) = conversion.mismatch(conversion.datum) {
                return Err(Diagnostic::semantic(
                    span,
                    format!("type mismatch: `%{letter}` takes {wanted}"),
                ));
            }
        }
        operands[0] = self.add_format(format, span);
        Ok(operands)
    }
}
