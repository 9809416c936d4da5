//! The interpreter's operations on variables, arrays and aggregates.
//!
//! `keys` is where an element's keys start on the stack; they run to its top.

use super::aggregate::Aggregate;
use super::array::{Cell, Full, Key};
use super::{Flow, Run, Runtime, Unwind, fail};
use crate::script::diagnostic::{Diagnostic, Span};
use crate::script::operator::Extractor;
use crate::script::program::{Foreach, Global, Node, Op, Slot};
use crate::script::syntax::ast::{Order, SortKey};
use crate::script::value::{Value, quoted};

/// An entry as `foreach` sees it: its keys, and what it is worth for sorting.
type Row = (Key, Value);

impl Cell {
    fn worth(&self, extractor: Option<Extractor>) -> Value {
        match self {
            Cell::Value(value) => value.clone(),
            Cell::Aggregate(aggregate) => aggregate
                .extract(extractor.unwrap_or(Extractor::Count))
                .unwrap_or(i64::MAX)
                .into(),
        }
    }
}

impl Run<'_, '_> {
    fn cell(&self, global: usize, keys: usize) -> Option<&Cell> {
        self.runtime.arrays[global].get(&self.runtime.stack[keys..])
    }

    #[inline]
    pub(super) fn load(&self, slot: Slot, keys: usize) -> Value {
        match slot {
            Slot::Local(index) => &self.runtime.stack[self.base + index],
            Slot::Global(global) => &self.runtime.scalars[global],
            Slot::Element(global) => match self.cell(global, keys) {
                Some(Cell::Value(value)) => value,
                _ => &self.runtime.declared[global].initial,
            },
        }
        .clone()
    }

    #[inline]
    pub(super) fn store(&mut self, slot: Slot, keys: usize, value: Value, span: Span) -> Flow<()> {
        match slot {
            Slot::Local(index) => self.runtime.stack[self.base + index] = value,
            Slot::Global(global) => self.runtime.scalars[global] = value,
            Slot::Element(global) => {
                match self.runtime.arrays[global].get_mut(&self.runtime.stack[keys..]) {
                    Some(cell) => *cell = Cell::Value(value),
                    None => self.insert(global, keys, Cell::Value(value), span)?,
                }
            }
        }
        Ok(())
    }

    fn insert(&mut self, global: usize, keys: usize, cell: Cell, span: Span) -> Flow<()> {
        let Global { name, capacity, .. } = &self.runtime.declared[global];
        self.runtime.arrays[global].insert(&self.runtime.stack[keys..], cell).map_err(|Full| {
            let message = format!("Array overflow: `{name}` is full at {capacity} entries (MAXMAPENTRIES)");
            let help =
                format!("raise it with `-D MAXMAPENTRIES=N` or `global {name}[N]`; `global {name}%` drops the oldest");
            Unwind::Error(Diagnostic::runtime(span, message).help(help))
        })
    }

    fn pattern(&mut self, keys: &[Node]) -> Flow<Vec<Option<Value>>> {
        keys.iter()
            .map(|key| (!is_wildcard(key)).then(|| self.eval(key)).transpose())
            .collect()
    }

    pub(super) fn contains(&mut self, global: usize, keys: &[Node]) -> Flow {
        if !keys.iter().any(is_wildcard) {
            return self.with(keys, |run, keys| {
                Ok(run.cell(global, keys).is_some().into())
            });
        }
        let pattern = self.pattern(keys)?;
        Ok((!self.runtime.arrays[global].slice(&pattern).is_empty()).into())
    }

    pub(super) fn delete(&mut self, slot: Slot, keys: &[Node]) -> Flow {
        match slot {
            Slot::Element(global) if keys.iter().any(is_wildcard) => {
                let pattern = self.pattern(keys)?;
                let array = &mut self.runtime.arrays[global];
                let doomed: Vec<Key> = array
                    .slice(&pattern)
                    .into_iter()
                    .map(|(key, _)| key.clone())
                    .collect();
                doomed.iter().for_each(|key| array.remove(key));
            }
            Slot::Element(global) => self.with(keys, |run, keys| {
                run.runtime.arrays[global].remove(&run.runtime.stack[keys..]);
                Ok(())
            })?,
            Slot::Global(global) => {
                self.runtime.arrays[global].clear();
                self.runtime.scalars[global].clear();
            }
            Slot::Local(index) => self.runtime.stack[self.base + index].clear(),
        }
        Ok(Value::NOTHING)
    }

    /// The number lies at `start`, before the keys.
    pub(super) fn accumulate(&mut self, global: usize, start: usize, span: Span) -> Flow {
        let (number, shape) = (
            self.runtime.stack[start].long(),
            self.runtime.declared[global].histogram,
        );
        match self.runtime.arrays[global].get_mut(&self.runtime.stack[start + 1..]) {
            Some(Cell::Aggregate(aggregate)) => aggregate.add(number, shape),
            _ => self.insert(
                global,
                start + 1,
                Cell::Aggregate(Box::new(Aggregate::new(number, shape))),
                span,
            )?,
        }
        Ok(number.into())
    }

    fn aggregate(&self, global: usize, keys: usize, span: Span) -> Flow<&Aggregate> {
        match self.cell(global, keys) {
            Some(Cell::Aggregate(aggregate)) => Ok(aggregate),
            _ => Err(Unwind::Error(
                Diagnostic::runtime(span, "empty aggregate").help("test its `@count` first"),
            )),
        }
    }

    pub(super) fn extract(
        &self,
        global: usize,
        keys: usize,
        extractor: Extractor,
        span: Span,
    ) -> Flow {
        if matches!(extractor, Extractor::Count | Extractor::Sum)
            && self.cell(global, keys).is_none()
        {
            return Ok(Value::Long(0));
        }
        let number = self.aggregate(global, keys, span)?.extract(extractor);
        number.map_or_else(
            || fail(span, "the variance does not fit in 64 bits"),
            |number| Ok(number.into()),
        )
    }

    pub(super) fn histogram(&self, global: usize, keys: usize, span: Span) -> Flow {
        let shape = self.runtime.declared[global]
            .histogram
            .expect("the checker noted the shape");
        Ok(self.aggregate(global, keys, span)?.picture(shape).into())
    }

    /// The bucket's number lies at `start`, before the keys.
    pub(super) fn bucket(&self, global: usize, start: usize, span: Span) -> Flow {
        let count = self
            .aggregate(global, start + 1, span)?
            .buckets
            .get(self.runtime.stack[start].long() as usize);
        count.map_or_else(
            || fail(span, "histogram index out of range"),
            |&count| Ok(count.into()),
        )
    }

    /// It runs over a copy, so the body may change the array.
    pub(super) fn foreach(&mut self, foreach: &Foreach, node: &Node) -> Flow {
        let [body, limit, keys @ ..] = &node.operands[..] else {
            unreachable!("a `Foreach` has a body and a limit")
        };
        let limit = self.long(limit)?.max(0) as usize;
        let rows = if foreach.buckets {
            let counts = self.with(keys, |run, keys| {
                Ok(run
                    .aggregate(foreach.global, keys, node.span)?
                    .buckets
                    .clone())
            })?;
            let rows = counts
                .into_iter()
                .enumerate()
                .map(|(index, count)| (Key::from([index.into()]), count.into()));
            sorted(rows.collect(), foreach.order)
        } else {
            let pattern = self.pattern(keys)?;
            self.runtime.rows(foreach.global, &pattern, foreach.order)
        };
        for (key, value) in rows.into_iter().take(limit) {
            for (&slot, value) in foreach
                .keys
                .iter()
                .chain(&foreach.value)
                .zip(key.iter().chain([&value]))
            {
                self.store(slot, 0, value.clone(), node.span)?;
            }
            if !self.turn(body, node.span)? {
                break;
            }
        }
        Ok(Value::NOTHING)
    }
}

fn is_wildcard(key: &Node) -> bool {
    matches!(key.op, Op::Wildcard)
}

fn sorted(mut rows: Vec<Row>, order: Option<Order>) -> Vec<Row> {
    if let Some(Order { by, descending }) = order {
        rows.sort_by(|left, right| {
            let (left, right) = if descending {
                (right, left)
            } else {
                (left, right)
            };
            match by {
                SortKey::Key(index) => left.0[index].cmp(&right.0[index]),
                SortKey::Value(_) => left.1.cmp(&right.1),
            }
        });
    }
    rows
}

impl Runtime<'_> {
    fn rows(&self, global: usize, pattern: &[Option<Value>], order: Option<Order>) -> Vec<Row> {
        let extractor = if let Some(Order {
            by: SortKey::Value(extractor),
            ..
        }) = order
        {
            extractor
        } else {
            None
        };
        let rows = self.arrays[global]
            .slice(pattern)
            .into_iter()
            .map(|(key, cell)| (key.clone(), cell.worth(extractor)));
        sorted(rows.collect(), order)
    }

    /// Prints the globals that the script writes and never reads.
    pub fn report_globals(&mut self) {
        let shown = |value: &Value| match value {
            Value::Long(number) => number.to_string(),
            Value::Text(text) => quoted(text),
        };
        let mut report = String::new();
        for (index, global) in self
            .declared
            .iter()
            .enumerate()
            .filter(|(_, global)| global.is_reported)
        {
            let name = &global.name;
            let rows = self.rows(
                index,
                &[],
                Some(Order {
                    by: SortKey::Value(None),
                    descending: true,
                }),
            );
            if global.arity == 0 && rows.is_empty() {
                let value = if global.is_aggregate {
                    " @count=0".into()
                } else {
                    format!("={}", shown(&self.scalars[index]))
                };
                report += &format!("{name}{value}\n");
            }
            for (key, value) in rows {
                let keys = key.iter().map(shown).collect::<Vec<_>>().join(",");
                let keys = if key.is_empty() {
                    keys
                } else {
                    format!("[{keys}]")
                };
                let value = match self.arrays[index].get(&key) {
                    Some(cell @ Cell::Aggregate(_)) => summary(cell),
                    _ => format!("={}", shown(&value)),
                };
                report += &format!("{name}{keys}{value}\n");
            }
        }
        self.world.out.extend(report.as_bytes());
    }
}

fn summary(aggregate: &Cell) -> String {
    let part = |name| format!(" {name}={}", aggregate.worth(Extractor::named(name)).long());
    ["@count", "@min", "@max", "@sum", "@avg"]
        .map(part)
        .concat()
}
