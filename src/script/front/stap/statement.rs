//! Tokens to statements.

use super::lexer::TokenKind;
use super::parser::StapParser;
use crate::script::diagnostic::{Diagnostic, Result};
use crate::script::front::ast::{
    Expression, ForeachStatement, Order, SortKey, Statement, StatementKind,
};
use crate::script::operator::Extractor;

impl StapParser<'_> {
    pub(super) fn block(&mut self) -> Result<Statement> {
        let span = self.peek().span;
        self.expect("{")?;
        let mut statements = Vec::new();
        while !self.take("}") {
            if self.peek().kind == TokenKind::End || self.peek().is("probe") {
                return Err(self
                    .expected("`}`")
                    .related(span, "to close this")
                    .help("add `}`"));
            }
            if !self.take(";") {
                statements.push(self.statement()?);
            }
        }
        Ok(Statement {
            kind: StatementKind::Block(statements),
            span,
        })
    }

    fn statement(&mut self) -> Result<Statement> {
        let span = self.peek().span;
        let kind = self.nested(Self::statement_kind)?;
        Ok(Statement { kind, span })
    }

    fn statement_kind(&mut self) -> Result<StatementKind> {
        if self.peek().is("{") {
            return Ok(self.block()?.kind);
        } else if self.take(";") {
            return Ok(StatementKind::Block(Vec::new()));
        }
        let parse = match self.peek().word().map_or("", |word| word) {
            "if" => Self::if_statement,
            "while" => Self::while_loop,
            "for" => Self::for_loop,
            "foreach" => Self::foreach,
            "try" => Self::try_catch,
            _ => return self.simple_statement(),
        };
        self.advance();
        parse(self)
    }

    fn simple_statement(&mut self) -> Result<StatementKind> {
        let kind = if self.take("return") {
            let has_value = !self.peek().is(";") && !self.peek().is("}");
            StatementKind::Return(if has_value {
                Some(self.expression()?)
            } else {
                None
            })
        } else if self.take("delete") {
            StatementKind::Delete(self.expression()?)
        } else if self.take("next") {
            StatementKind::Next
        } else if self.take("break") {
            StatementKind::Break
        } else if self.take("continue") {
            StatementKind::Continue
        } else {
            StatementKind::Expression(self.expression()?)
        };
        self.take(";");
        Ok(kind)
    }

    fn if_statement(&mut self) -> Result<StatementKind> {
        let mut arms = Vec::new();
        loop {
            arms.push((self.parenthesised()?, self.statement()?));
            if self.peek().is(";") && self.peek_at(1).is("else") {
                self.advance();
            }
            if !self.take("else") {
                return Ok(StatementKind::If {
                    arms,
                    otherwise: None,
                });
            }
            if !self.take("if") {
                return Ok(StatementKind::If {
                    arms,
                    otherwise: Some(Box::new(self.statement()?)),
                });
            }
        }
    }

    fn while_loop(&mut self) -> Result<StatementKind> {
        let test = Some(self.parenthesised()?);
        Ok(StatementKind::Loop {
            start: None,
            test,
            step: None,
            body: Box::new(self.statement()?),
        })
    }

    fn for_loop(&mut self) -> Result<StatementKind> {
        self.expect("(")?;
        let start = self.loop_clause(";")?;
        let test = self.loop_clause(";")?;
        let step = self.loop_clause(")")?;
        Ok(StatementKind::Loop {
            start,
            test,
            step,
            body: Box::new(self.statement()?),
        })
    }

    /// One of the three clauses of a `for`, which may be empty, and what closes it.
    fn loop_clause(&mut self, closing: &str) -> Result<Option<Expression>> {
        if self.take(closing) {
            return Ok(None);
        }
        let clause = self.expression()?;
        self.expect(closing)?;
        Ok(Some(clause))
    }

    fn try_catch(&mut self) -> Result<StatementKind> {
        let body = Box::new(self.block()?);
        self.expect("catch")?;
        let mut message = None;
        if self.take("(") {
            message = Some(self.name("a variable for the message")?);
            self.expect(")")?;
        }
        Ok(StatementKind::Try {
            body,
            message,
            handler: Box::new(self.block()?),
        })
    }

    /// `(value- = [a, b+] in array[x, *] @sum- limit n)`, with at most one of the signs.
    fn foreach(&mut self) -> Result<StatementKind> {
        self.expect("(")?;
        let mut order = None;
        let mut value = None;
        let signed = self.peek_at(1).is("+") || self.peek_at(1).is("-");
        if self.peek_at(1 + usize::from(signed)).is("=") {
            value = Some(self.name("a variable")?);
            self.sort_sign(SortKey::Value(None), &mut order)?;
            self.advance();
        }
        let mut index = 0;
        let bracketed = self.take("[");
        let mut key = |parser: &mut Self| {
            let name = parser.name("a variable")?;
            parser.sort_sign(SortKey::Key(index), &mut order)?;
            index += 1;
            Ok(name)
        };
        let keys = if bracketed {
            self.list_to("]", key)?
        } else {
            vec![key(self)?]
        };
        self.expect("in")?;
        let over = self.postfix()?;
        let extractor = self.peek().word().and_then(|word| Extractor::named(word));
        if extractor.is_some() {
            self.advance();
            if !self.peek().is("+") && !self.peek().is("-") {
                return Err(self.expected("`+` or `-`"));
            }
        }
        self.sort_sign(SortKey::Value(extractor), &mut order)?;
        let limit = if self.take("limit") {
            Some(self.expression()?)
        } else {
            None
        };
        self.expect(")")?;
        Ok(StatementKind::Foreach(Box::new(ForeachStatement {
            value,
            keys,
            over,
            order,
            limit,
            body: self.statement()?,
        })))
    }

    /// Takes a `+` or a `-`, if one comes next, which makes the loop sort by `by`.
    fn sort_sign(&mut self, by: SortKey, order: &mut Option<Order>) -> Result<()> {
        let span = self.peek().span;
        let descending = self.take("-");
        if !descending && !self.take("+") {
            return Ok(());
        }
        if order.is_some() {
            let error = Diagnostic::parse(span, "a `foreach` sorts by one thing only");
            return Err(error.help("remove one of the signs"));
        }
        *order = Some(Order { by, descending });
        Ok(())
    }
}
