//! Checking `@name[keys] = function(arguments)`.

use super::call::{AGGREGATING, usage};
use super::checker::{DChecker, KnownAggregation};
use crate::script::builtins::d::support;
use crate::script::diagnostic::{Diagnostic, Result, Span};
use crate::script::dtrace::{AggregatingFunction, AggregationShape, BucketScale};
use crate::script::front::ast::Identifier;
use crate::script::front::d::ast::{DExpr, DExprKind};
use crate::script::program::Node;
use std::rc::Rc;

/// The name and the keys of an aggregation, if `expr` is one.
pub fn as_aggregation(expr: &DExpr) -> Option<(&Rc<str>, &[DExpr])> {
    let (base, keys) = match &expr.kind {
        DExprKind::Index(base, keys) => (&**base, &keys[..]),
        _ => (expr, &[][..]),
    };
    match &base.kind {
        DExprKind::Aggregation(name) => Some((name, keys)),
        _ => None,
    }
}

impl DChecker<'_> {
    /// An argument that must be a whole aggregation.
    pub fn aggregation_named(&self, expr: &DExpr) -> Result<KnownAggregation> {
        let DExprKind::Aggregation(name) = &expr.kind else {
            return Err(Diagnostic::semantic(
                expr.span,
                "expected an aggregation, such as `@name`",
            ));
        };
        self.aggregations.get(name).cloned().ok_or_else(|| {
            Diagnostic::semantic(expr.span, format!("unknown aggregation `{name}`"))
                .help("add to it in an earlier clause")
                .suggest(name, self.aggregations.keys().map(|name| &**name))
        })
    }

    pub fn aggregate(
        &mut self,
        name: &Rc<str>,
        keys: &[DExpr],
        call: &DExpr,
        span: Span,
    ) -> Result<Node> {
        let (called, arguments) = match &call.kind {
            DExprKind::Call(called, arguments) if AGGREGATING.contains(&&*called.text) => {
                (called, arguments)
            }
            _ => {
                let error = Diagnostic::semantic(
                    call.span,
                    "an aggregation takes only an aggregating function",
                );
                return Err(error.help(format!("there are {}", AGGREGATING.join(", "))));
            }
        };
        let (function, weight) = self.aggregating_function(called, arguments)?;
        let mut numbers = Vec::new();
        for argument in [arguments.first(), weight] {
            numbers.push(match argument {
                Some(argument) => self.condition(argument)?,
                None => Node::constant(1, span),
            });
        }
        let keys = self.key_values(keys)?;
        if !self.aggregations.contains_key(name) {
            let types: Rc<[_]> = keys.iter().map(|key| key.ty).collect();
            let kinds = types
                .iter()
                .filter_map(|&ty| self.types.datum_kind(ty))
                .collect();
            let index = self.program.aggregations.len();
            self.program.aggregations.push(AggregationShape {
                function: function.clone(),
                keys: kinds,
            });
            self.aggregations.insert(
                name.clone(),
                KnownAggregation {
                    index,
                    keys: types,
                    first_use: span,
                },
            );
        }
        let known = self.aggregations[name].clone();
        if self.program.aggregations[known.index].function != function {
            let message = format!("`{name}` has one function, with the same constants, everywhere");
            let error = Diagnostic::semantic(call.span, message)
                .related(known.first_use, "it has this one");
            return Err(error.help("use a second aggregation"));
        }
        let mut operands = vec![Node::constant(known.index, span)];
        let mut builtin = &support::COUNT;
        if function != AggregatingFunction::Count {
            builtin = &support::AGGREGATE;
            operands.extend(numbers);
        }
        operands.extend(self.keys(keys, &known.keys, known.first_use, span)?);
        Ok(Node::call(builtin, operands, span))
    }

    /// The function, and for a histogram the argument that says how much the value counts.
    fn aggregating_function<'e>(
        &mut self,
        called: &Identifier,
        arguments: &'e [DExpr],
    ) -> Result<(AggregatingFunction, Option<&'e DExpr>)> {
        let mut constant = |index: usize| match arguments.get(index) {
            Some(argument) => self.constant(argument, "a bound or a step of a histogram"),
            None => Ok(1),
        };
        let (scale, weight) = match (&*called.text, arguments.len()) {
            ("count", 0) => return Ok((AggregatingFunction::Count, None)),
            ("sum", 1) => return Ok((AggregatingFunction::Sum, None)),
            ("min", 1) => return Ok((AggregatingFunction::Min, None)),
            ("max", 1) => return Ok((AggregatingFunction::Max, None)),
            ("avg", 1) => return Ok((AggregatingFunction::Average, None)),
            ("stddev", 1) => return Ok((AggregatingFunction::StandardDeviation, None)),
            ("quantize", 1..=2) => (Ok(BucketScale::powers_of_two()), 1),
            ("lquantize", 3..=5) => (
                BucketScale::linear(constant(1)?, constant(2)?, constant(3)?),
                4,
            ),
            ("llquantize", 5..=6) => (
                BucketScale::log_linear(constant(1)?, constant(2)?, constant(3)?, constant(4)?),
                5,
            ),
            ("count", _) => return Err(usage(called, "count()")),
            ("quantize", _) => return Err(usage(called, "quantize(value, weight?)")),
            ("lquantize", _) => {
                return Err(usage(called, "lquantize(value, low, high, step?, weight?)"));
            }
            ("llquantize", _) => {
                return Err(usage(
                    called,
                    "llquantize(value, factor, low, high, steps, weight?)",
                ));
            }
            (name, _) => return Err(usage(called, &format!("{name}(value)"))),
        };
        let scale = scale.map_err(|why| Diagnostic::semantic(called.span, why))?;
        self.budget.spend(scale.buckets() / 4, called.span)?;
        Ok((AggregatingFunction::Histogram(scale), arguments.get(weight)))
    }
}
