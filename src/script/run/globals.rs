//! The interpreter's operations on variables, arrays and aggregates.
//!
//! `keys` is where an element's keys start on the stack; they run to its top.

use super::aggregate::Aggregate;
use super::array::{ArrayFull, ArrayKey, Element};
use super::{EvalResult, HandlerRun, Runtime, Unwind, fail};
use crate::script::diagnostic::{Diagnostic, Span};
use crate::script::front::ast::{Order, SortKey};
use crate::script::operator::Extractor;
use crate::script::program::{ForeachLoop, GlobalVariable, Node, Operation, Storage};
use crate::script::value::{ScriptValue, quoted};

/// An entry of an array or a bucket of a histogram, as `foreach` sees it.
struct SortableEntry {
    key: ArrayKey,
    value: ScriptValue,
}

impl Element {
    /// The value itself, or of an aggregate what the extractor gives, which is its count by
    /// default.
    fn sort_value(&self, extractor: Option<Extractor>) -> ScriptValue {
        match self {
            Element::Value(value) => value.clone(),
            Element::Aggregate(aggregate) => {
                let number = aggregate.extract(extractor.unwrap_or(Extractor::Count));
                // Only a variance can be missing, when it is too large.
                number.unwrap_or(i64::MAX).into()
            }
        }
    }
}

impl HandlerRun<'_, '_> {
    fn element(&self, global: usize, keys: usize) -> Option<&Element> {
        self.runtime.arrays[global].get(&self.runtime.stack[keys..])
    }

    #[inline]
    pub(super) fn load(&self, slot: Storage, keys: usize) -> ScriptValue {
        match slot {
            Storage::Local(index) => &self.runtime.stack[self.base + index],
            Storage::Global(global) => &self.runtime.scalars[global],
            Storage::Element(global) => match self.element(global, keys) {
                Some(Element::Value(value)) => value,
                _ => &self.runtime.declared[global].initial,
            },
        }
        .clone()
    }

    #[inline]
    pub(super) fn store(
        &mut self,
        slot: Storage,
        keys: usize,
        value: ScriptValue,
        span: Span,
    ) -> EvalResult<()> {
        match slot {
            Storage::Local(index) => self.runtime.stack[self.base + index] = value,
            Storage::Global(global) => self.runtime.scalars[global] = value,
            Storage::Element(global)
                if self.runtime.declared[global].drops_zeros && value == ScriptValue::Long(0) =>
            {
                self.runtime.arrays[global].remove(&self.runtime.stack[keys..]);
            }
            Storage::Element(global) => {
                match self.runtime.arrays[global].get_mut(&self.runtime.stack[keys..]) {
                    Some(element) => *element = Element::Value(value),
                    None => self.insert(global, keys, Element::Value(value), span)?,
                }
            }
        }
        Ok(())
    }

    fn insert(
        &mut self,
        global: usize,
        keys: usize,
        element: Element,
        span: Span,
    ) -> EvalResult<()> {
        let key = &self.runtime.stack[keys..];
        let Err(ArrayFull) = self.runtime.arrays[global].insert(key, element) else {
            return Ok(());
        };
        let GlobalVariable { name, capacity, .. } = &self.runtime.declared[global];
        let message =
            format!("Array overflow: `{name}` is full at {capacity} entries (MAXMAPENTRIES)");
        let help = format!(
            "raise it with `-D MAXMAPENTRIES=N` or `global {name}[N]`; `global {name}%` drops the \
             oldest"
        );
        Err(Unwind::Error(Diagnostic::runtime(span, message).help(help)))
    }

    /// Evaluates the keys of a slice. A wildcard gives `None`.
    fn pattern(&mut self, keys: &[Node]) -> EvalResult<Vec<Option<ScriptValue>>> {
        let mut pattern = Vec::with_capacity(keys.len());
        for key in keys {
            pattern.push(if is_wildcard(key) {
                None
            } else {
                Some(self.eval(key)?)
            });
        }
        Ok(pattern)
    }

    pub(super) fn contains(&mut self, global: usize, keys: &[Node]) -> EvalResult {
        if !keys.iter().any(is_wildcard) {
            return self.with(keys, |run, keys| {
                Ok(run.element(global, keys).is_some().into())
            });
        }
        let pattern = self.pattern(keys)?;
        Ok((!self.runtime.arrays[global].slice(&pattern).is_empty()).into())
    }

    pub(super) fn delete(&mut self, slot: Storage, keys: &[Node]) -> EvalResult {
        match slot {
            Storage::Element(global) if keys.iter().any(is_wildcard) => {
                let pattern = self.pattern(keys)?;
                let array = &mut self.runtime.arrays[global];
                let matching = array.slice(&pattern).into_iter();
                let matching: Vec<ArrayKey> = matching.map(|(key, _)| key.clone()).collect();
                for key in matching {
                    array.remove(&key);
                }
            }
            Storage::Element(global) => self.with(keys, |run, keys| {
                run.runtime.arrays[global].remove(&run.runtime.stack[keys..]);
                Ok(())
            })?,
            Storage::Global(global) => {
                self.runtime.arrays[global].clear();
                self.runtime.scalars[global].clear();
            }
            Storage::Local(index) => self.runtime.stack[self.base + index].clear(),
        }
        Ok(ScriptValue::NOTHING)
    }

    /// `<<<`. The number lies at `start`, before the keys.
    pub(super) fn accumulate(&mut self, global: usize, start: usize, span: Span) -> EvalResult {
        let number = self.runtime.stack[start].long();
        let shape = self.runtime.declared[global].histogram;
        let (keys, repeats) = (start + 1, self.event.repeats);
        match self.runtime.arrays[global].get_mut(&self.runtime.stack[keys..]) {
            Some(Element::Aggregate(aggregate)) => aggregate.add(number, repeats, shape),
            _ => {
                let aggregate = Box::new(Aggregate::new(number, repeats, shape));
                self.insert(global, keys, Element::Aggregate(aggregate), span)?;
            }
        }
        Ok(number.into())
    }

    fn aggregate(&self, global: usize, keys: usize, span: Span) -> EvalResult<&Aggregate> {
        match self.element(global, keys) {
            Some(Element::Aggregate(aggregate)) => Ok(aggregate),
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
    ) -> EvalResult {
        let is_zero_if_empty = match extractor {
            Extractor::Count => true,
            Extractor::Sum => self.runtime.state.dialect.sums_empty_aggregates(),
            _ => false,
        };
        if is_zero_if_empty && self.element(global, keys).is_none() {
            return Ok(ScriptValue::Long(0));
        }
        match self.aggregate(global, keys, span)?.extract(extractor) {
            Some(number) => Ok(number.into()),
            None => fail(span, "the variance does not fit in 64 bits"),
        }
    }

    pub(super) fn histogram(&self, global: usize, keys: usize, span: Span) -> EvalResult {
        let shape = self.runtime.declared[global]
            .histogram
            .expect("the checker noted the shape");
        let margin = self.runtime.state.limits.histogram_margin;
        Ok(self
            .aggregate(global, keys, span)?
            .draw(shape, margin)
            .into())
    }

    /// The count of one bucket. Its index lies at `start`, before the keys.
    pub(super) fn bucket(&self, global: usize, start: usize, span: Span) -> EvalResult {
        let index = self.runtime.stack[start].long() as usize;
        match self.aggregate(global, start + 1, span)?.buckets.get(index) {
            Some(&count) => Ok(count.into()),
            None => fail(span, "histogram index out of range"),
        }
    }

    /// It runs over a copy, so the body may change the array.
    pub(super) fn foreach(&mut self, foreach: &ForeachLoop, node: &Node) -> EvalResult {
        let [body, limit, keys @ ..] = &node.operands[..] else {
            unreachable!("a `Foreach` has a body and a limit")
        };
        let limit = self.long(limit)?.max(0) as usize;
        let mut entries = if foreach.buckets {
            self.with(keys, |run, keys| {
                run.buckets(foreach.global, keys, node.span)
            })?
        } else {
            let pattern = self.pattern(keys)?;
            self.runtime
                .entries(foreach.global, &pattern, foreach.order)
        };
        if let Some(order) = foreach.order {
            sort(&mut entries, order);
        }
        for entry in entries.into_iter().take(limit) {
            for (&variable, key) in foreach.keys.iter().zip(entry.key.iter()) {
                self.store(variable, 0, key.clone(), node.span)?;
            }
            if let Some(variable) = foreach.value {
                self.store(variable, 0, entry.value, node.span)?;
            }
            if !self.iterate(body, node.span)? {
                break;
            }
        }
        Ok(ScriptValue::NOTHING)
    }

    /// The counts of a histogram, by the index of their bucket.
    fn buckets(&self, global: usize, keys: usize, span: Span) -> EvalResult<Vec<SortableEntry>> {
        let mut entries = Vec::new();
        for (index, &count) in self
            .aggregate(global, keys, span)?
            .buckets
            .iter()
            .enumerate()
        {
            entries.push(SortableEntry {
                key: ArrayKey::from([index.into()]),
                value: count.into(),
            });
        }
        Ok(entries)
    }
}

fn is_wildcard(key: &Node) -> bool {
    matches!(key.op, Operation::Wildcard)
}

/// Entries that are equal keep the order of their insertion, in either direction.
fn sort(entries: &mut [SortableEntry], order: Order) {
    entries.sort_by(|left, right| {
        let ascending = match order.by {
            SortKey::Key(index) => left.key[index].cmp(&right.key[index]),
            SortKey::Value(_) => left.value.cmp(&right.value),
        };
        if order.descending {
            ascending.reverse()
        } else {
            ascending
        }
    });
}

impl Runtime<'_> {
    /// The entries that match `pattern`, unsorted, each with the value that `order` would sort by.
    fn entries(
        &self,
        global: usize,
        pattern: &[Option<ScriptValue>],
        order: Option<Order>,
    ) -> Vec<SortableEntry> {
        let extractor = match order.map(|order| order.by) {
            Some(SortKey::Value(extractor)) => extractor,
            _ => None,
        };
        let mut entries = Vec::new();
        for (key, element) in self.arrays[global].slice(pattern) {
            entries.push(SortableEntry {
                key: key.clone(),
                value: element.sort_value(extractor),
            });
        }
        entries
    }

    /// Prints the globals that the script writes and never reads.
    pub fn report_globals(&mut self) {
        for (index, global) in self.declared.iter().enumerate() {
            if global.is_reported {
                let report = self.report(index);
                self.state.out.extend(report.as_bytes());
            }
        }
    }

    /// A line for a scalar, or for each entry of an array from the greatest value down.
    fn report(&self, index: usize) -> String {
        let global = &self.declared[index];
        let name = &global.name;
        let mut entries = self.entries(index, &[], None);
        if global.arity == 0 && entries.is_empty() {
            if global.is_aggregate {
                return format!("{name} @count=0\n");
            }
            return format!("{name}={}\n", literal(&self.scalars[index]));
        }
        sort(
            &mut entries,
            Order {
                by: SortKey::Value(None),
                descending: true,
            },
        );
        let mut report = String::new();
        for SortableEntry { key, value } in entries {
            report += name;
            if !key.is_empty() {
                let keys: Vec<String> = key.iter().map(literal).collect();
                report += &format!("[{}]", keys.join(","));
            }
            if let Some(aggregate @ Element::Aggregate(_)) = self.arrays[index].get(&key) {
                for extractor in ["@count", "@min", "@max", "@sum", "@avg"] {
                    let number = aggregate.sort_value(Extractor::named(extractor)).long();
                    report += &format!(" {extractor}={number}");
                }
            } else {
                report += &format!("={}", literal(&value));
            }
            report.push('\n');
        }
        report
    }
}

/// A value as a script would write it.
fn literal(value: &ScriptValue) -> String {
    match value {
        ScriptValue::Long(number) => number.to_string(),
        ScriptValue::Text(text) => quoted(text),
    }
}
