//! From a clause to handlers.

use super::aggregation::as_aggregation;
use super::call::is_in;
use super::checker::{ClauseScope, DChecker};
use super::nodes::call_shared;
use super::probe::ProbeMatch;
use super::types::CType;
use crate::script::builtins::{self, d::support};
use crate::script::check::split::{self, SplitHandler, WholeScript};
use crate::script::diagnostic::{Diagnostic, Result, Span};
use crate::script::dialect::Dialect;
use crate::script::dtrace::ClauseInfo;
use crate::script::front::ast::Identifier;
use crate::script::front::d::ast::{DClause, DExpr, DExprKind, DStatement};
use crate::script::operator::BinaryOperator;
use crate::script::program::{CheckedFunction, Node, Operation, ProbeHandler};
use crate::script::value::ScriptValue;

/// Fails if `earlier` is set. The action at `span` cannot come after that one.
fn must_not_follow(earlier: Option<Span>, span: Span, message: &str) -> Result<()> {
    match earlier {
        Some(earlier) => Err(Diagnostic::semantic(span, message)
            .related(earlier, "this comes before it")
            .help("move it to a clause of its own")),
        None => Ok(()),
    }
}

fn block(statements: Vec<Node>, span: Span) -> Node {
    Node::new(Operation::Block, statements, span)
}

impl DChecker<'_> {
    /// Adds the handler of the clause with this number, for probes that `description` has matched.
    pub fn add_handler(
        &mut self,
        clause: &DClause,
        number: usize,
        description: &Identifier,
        matched: ProbeMatch,
    ) -> Result<()> {
        let span = description.span;
        // A predicate may name a variable that only its own clause declares.
        self.has_met_unknown_variable = false;
        let body = match self.clause_body(clause, &matched, span) {
            Err(error) if self.has_met_unknown_variable && clause.predicate.is_some() => {
                self.start_clause(&matched);
                self.statements(&clause.body).map_err(|_| error)?;
                self.clause_body(clause, &matched, span)?
            }
            other => other?,
        };
        let index = Node::constant(self.program.clauses.len(), span);
        self.program.clauses.push(ClauseInfo {
            number,
            naming: matched.naming,
        });
        let root = CheckedFunction {
            locals: vec![ScriptValue::NOTHING; self.clause.locals],
            body: block(
                vec![Node::call(&support::START_CLAUSE, vec![index], span), body],
                span,
            ),
            fallthrough: ScriptValue::NOTHING,
            successor: None,
        };
        let script = WholeScript {
            functions: &[],
            globals: &self.globals,
            dialect: &Dialect::default(),
        };
        let SplitHandler { body, entry, .. } =
            split::split(&root, 0, &matched.when, script, &mut self.budget)?;
        self.handlers.push(ProbeHandler {
            when: matched.when,
            point: description.text.to_string(),
            alias: None,
            span,
            body,
            entry,
        });
        Ok(())
    }

    fn start_clause(&mut self, matched: &ProbeMatch) {
        self.clause = ClauseScope {
            arguments: matched.arguments,
            derived: matched.derived,
            ..ClauseScope::default()
        };
    }

    fn clause_body(&mut self, clause: &DClause, matched: &ProbeMatch, span: Span) -> Result<Node> {
        self.start_clause(matched);
        let mut tests = Vec::new();
        if matched.only_in_target {
            let [pid, target] = ["pid", "target"].map(|name| call_shared(name, Vec::new(), span));
            tests.push(pid.binary(BinaryOperator::Equal, target));
        }
        if let Some(condition) = matched.derived.and_then(|derived| derived.condition) {
            tests.push(self.derived_value(condition, span)?.node);
        }
        if let Some(predicate) = &clause.predicate {
            tests.push(self.condition(predicate)?);
        }
        let mut statements = self.statements(&clause.body)?;
        // A clause that does nothing else prints the name of its probe.
        let is_bare = statements.len() == usize::from(self.clause.speculates.is_some());
        if is_bare || self.clause.records.is_some() {
            statements.insert(0, Node::call(&support::START_RECORD, Vec::new(), span));
            statements.push(Node::call(&support::END_RECORD, Vec::new(), span));
        }
        let body = block(statements, span);
        Ok(
            match tests
                .into_iter()
                .reduce(|left, right| Node::new(Operation::And, vec![left, right], span))
            {
                Some(test) => Node::new(Operation::If, vec![test, body, Node::nothing(span)], span),
                None => body,
            },
        )
    }

    fn statements(&mut self, statements: &[DStatement]) -> Result<Vec<Node>> {
        let mut nodes = Vec::new();
        for statement in statements {
            nodes.push(match statement {
                DStatement::Expression(expr) => self.statement(expr)?,
                DStatement::If {
                    test,
                    then,
                    otherwise,
                } => {
                    let span = test.span;
                    let mut operands = vec![self.condition(test)?];
                    for branch in [then, otherwise] {
                        operands.push(block(
                            self.conditionally(|checker| checker.statements(branch))?,
                            span,
                        ));
                    }
                    Node::new(Operation::If, operands, span)
                }
            });
        }
        Ok(nodes)
    }

    fn statement(&mut self, expr: &DExpr) -> Result<Node> {
        let span = expr.span;
        match &expr.kind {
            DExprKind::Binary(",", first, second) => {
                return Ok(block(
                    vec![self.statement(first)?, self.statement(second)?],
                    span,
                ));
            }
            DExprKind::Assign {
                to,
                op: None,
                value,
            } => {
                if let Some((name, keys)) = as_aggregation(to) {
                    must_not_follow(
                        self.clause.speculates,
                        span,
                        "an aggregation cannot be held back in a speculation",
                    )?;
                    must_not_follow(
                        self.clause.commits,
                        span,
                        "an aggregation cannot follow `commit`",
                    )?;
                    self.clause.aggregates.get_or_insert(span);
                    return self.aggregate(name, keys, value, span);
                }
            }
            DExprKind::Call(name, arguments) if is_in(builtins::d::SPECULATIONS, &name.text) => {
                return self.speculation_action(name, arguments, span);
            }
            DExprKind::Call(name, arguments) if is_in(builtins::d::ACTIONS, &name.text) => {
                // These take effect at once, and a speculation could not take them back.
                if !["trace", "print", "printf", "tracemem"].contains(&&*name.text) {
                    let message = format!("`{}` cannot be held back in a speculation", name.text);
                    must_not_follow(self.clause.speculates, span, &message)?;
                }
                self.note_record(span)?;
                return self.action(name, arguments, span);
            }
            _ => {}
        }
        let value = self.value(expr)?;
        if matches!(expr.kind, DExprKind::Call(..))
            && matches!(self.types.get(value.ty), CType::Stack | CType::Symbol)
        {
            self.note_record(span)?;
            return self.trace(value);
        }
        Ok(value.node)
    }

    fn note_record(&mut self, span: Span) -> Result<()> {
        self.clause.records.get_or_insert(span);
        must_not_follow(
            self.clause.commits,
            span,
            "a clause that commits a speculation can print nothing else",
        )
    }

    fn speculation_action(
        &mut self,
        name: &Identifier,
        arguments: &[DExpr],
        span: Span,
    ) -> Result<Node> {
        let call = self.call(name, arguments, span)?.node;
        let ClauseScope {
            records,
            aggregates,
            speculates,
            commits,
            ..
        } = &mut self.clause;
        match &*name.text {
            "commit" => {
                must_not_follow(
                    speculates.or(*records),
                    span,
                    "a clause that commits a speculation can print nothing else",
                )?;
                commits.get_or_insert(span);
            }
            "speculate" => {
                let earlier = speculates.or(*commits).or(*records).or(*aggregates);
                must_not_follow(
                    earlier,
                    span,
                    "`speculate` must be the first action of its clause",
                )?;
                *speculates = Some(span);
                let leave = Node::new(Operation::Next, Vec::new(), span);
                return Ok(Node::new(
                    Operation::If,
                    vec![call, Node::nothing(span), leave],
                    span,
                ));
            }
            _ => {}
        }
        Ok(call)
    }
}
