//! D's aggregations: what they collect, and how they are sorted and printed.

use super::buckets::BucketScale;
use super::datum::DatumKind;
use super::format::DFormat;
use super::options::DOptions;
use crate::script::value::ScriptValue;
use rustc_hash::{FxHashMap, FxHashSet};
use std::cmp::Ordering;
use std::io::Write;

/// About how much memory one aggregation may take. A key such as `timestamp` would fill any.
const MAX_BYTES: usize = 1 << 30;

/// About what an entry takes without its buckets, with a string or two among its keys.
const ENTRY_BYTES: usize = 256;

#[derive(Clone, PartialEq)]
pub enum AggregatingFunction {
    Count,
    Sum,
    Min,
    Max,
    Average,
    StandardDeviation,
    Histogram(BucketScale),
}

/// What the checker has found out about an aggregation.
#[derive(Clone)]
pub struct AggregationShape {
    pub function: AggregatingFunction,
    pub keys: Vec<DatumKind>,
}

/// What has been collected for one key.
#[derive(Default)]
struct Accumulator {
    count: i64,
    /// The number of events, the sum, the least or the greatest.
    total: i128,
    /// For the deviation: the first value, and the sum of the squared distances from it. Those are
    /// small even for clocks and addresses.
    first: i64,
    squares: u128,
    buckets: Vec<i64>,
}

impl Accumulator {
    #[inline]
    fn add(&mut self, function: &AggregatingFunction, value: i64, weight: i64) {
        let is_first = self.count == 0;
        self.count += 1;
        match function {
            AggregatingFunction::Count => self.total += i128::from(weight),
            AggregatingFunction::Sum | AggregatingFunction::Average => {
                self.total += i128::from(value)
            }
            AggregatingFunction::Min | AggregatingFunction::Max if is_first => {
                self.total = value.into()
            }
            AggregatingFunction::Min => self.total = self.total.min(value.into()),
            AggregatingFunction::Max => self.total = self.total.max(value.into()),
            AggregatingFunction::StandardDeviation => {
                if is_first {
                    self.first = value;
                }
                self.total += i128::from(value) - i128::from(self.first);
                self.squares = self
                    .squares
                    .saturating_add(u128::from(value.abs_diff(self.first)).pow(2));
            }
            AggregatingFunction::Histogram(scale) => {
                self.buckets.resize(scale.buckets(), 0);
                let count = &mut self.buckets[scale.bucket_of(value)];
                *count = count.wrapping_add(weight);
            }
        }
    }

    /// The number that is printed, and that entries are sorted by. For a histogram it is the sum of
    /// what was added, as far as the buckets tell.
    fn value(&self, function: &AggregatingFunction) -> i128 {
        let count = i128::from(self.count.max(1));
        match function {
            AggregatingFunction::Count
            | AggregatingFunction::Sum
            | AggregatingFunction::Min
            | AggregatingFunction::Max => self.total,
            AggregatingFunction::Average => self.total / count,
            AggregatingFunction::StandardDeviation => {
                // The square of the sum could overflow, so it is divided in two parts.
                let (sum, count) = (self.total.unsigned_abs(), count as u128);
                let squared_sum = (sum / count)
                    .saturating_mul(sum)
                    .saturating_add((sum % count).saturating_mul(sum) / count);
                (self.squares.saturating_sub(squared_sum) / count).isqrt() as i128
            }
            AggregatingFunction::Histogram(scale) => {
                let mut sum = 0i128;
                for (bucket, &count) in self.buckets.iter().enumerate() {
                    sum = sum.saturating_add(scale.value_of(bucket).saturating_mul(count.into()));
                }
                sum
            }
        }
    }

    /// The value, and for histograms that tie in that, the count of the bucket that adds nothing.
    fn rank(&self, function: &AggregatingFunction) -> (i128, i64) {
        let zeros = match function {
            AggregatingFunction::Histogram(scale) => self.buckets.get(scale.bucket_of(0)).copied(),
            _ => None,
        };
        (self.value(function), zeros.unwrap_or(0))
    }
}

pub struct Aggregation {
    shape: AggregationShape,
    entries: FxHashMap<Box<[ScriptValue]>, Accumulator>,
    /// What `normalize` has set. It is never 0.
    pub divisor: i64,
    /// One that `printa` has printed is not printed again at the end.
    pub was_printed: bool,
}

impl Aggregation {
    pub fn new(shape: AggregationShape) -> Aggregation {
        Aggregation {
            shape,
            entries: FxHashMap::default(),
            divisor: 1,
            was_printed: false,
        }
    }

    pub fn is_empty(&self) -> bool {
        self.entries.is_empty()
    }

    /// `weight` is how much it counts, for `count()` and for a histogram.
    #[inline]
    pub fn add(&mut self, key: &[ScriptValue], value: i64, weight: i64) -> Result<(), String> {
        let function = &self.shape.function;
        if let Some(entry) = self.entries.get_mut(key) {
            entry.add(function, value, weight);
            return Ok(());
        }
        let mut entry = Accumulator::default();
        entry.add(function, value, weight);
        let most = MAX_BYTES / (ENTRY_BYTES + size_of_val(&entry.buckets[..]));
        if self.entries.len() >= most {
            return Err(format!(
                "this aggregation is full at {most} keys; use fewer, or `trunc` it from a timer"
            ));
        }
        self.entries.insert(key.into(), entry);
        Ok(())
    }

    /// Sets the values to 0, and keeps the keys.
    pub fn clear(&mut self) {
        for entry in self.entries.values_mut() {
            *entry = Accumulator::default();
        }
    }

    /// Keeps so many entries with the greatest values, or with the least if `count` is negative.
    pub fn truncate(&mut self, count: i64) {
        let mut entries: Vec<_> = self.entries.drain().collect();
        entries.sort_by_cached_key(|(key, entry)| (entry.rank(&self.shape.function), key.clone()));
        if count > 0 {
            entries.reverse();
        }
        entries.truncate(count.unsigned_abs() as usize);
        self.entries.extend(entries);
    }
}

/// One key of the aggregations that are printed together.
struct Row<'a> {
    key: &'a [ScriptValue],
    /// In the order in which they count for sorting.
    ranks: Vec<(i128, i64)>,
}

fn compare_keys(left: &Row, right: &Row, kinds: &[DatumKind], first: usize) -> Ordering {
    let first = if first < kinds.len() { first } else { 0 };
    for index in (first..kinds.len()).chain(0..first) {
        let (left, right) = (&left.key[index], &right.key[index]);
        let order = match kinds[index] {
            DatumKind::Integer { signed: false, .. } => {
                (left.long() as u64).cmp(&(right.long() as u64))
            }
            _ => left.cmp(right),
        };
        if order.is_ne() {
            return order;
        }
    }
    Ordering::Equal
}

fn sorted_rows<'a>(aggregations: &[&'a Aggregation], options: &DOptions) -> Vec<Row<'a>> {
    let keys: FxHashSet<&[ScriptValue]> = aggregations
        .iter()
        .flat_map(|it| it.entries.keys())
        .map(|key| &**key)
        .collect();
    let mut rows = Vec::new();
    for key in keys {
        let mut ranks = Vec::new();
        for aggregation in aggregations {
            let entry = aggregation.entries.get(key);
            ranks.push(entry.map_or((0, 0), |entry| entry.rank(&aggregation.shape.function)));
        }
        if options.first_sort_value < ranks.len() {
            ranks.rotate_left(options.first_sort_value);
        }
        rows.push(Row { key, ranks });
    }
    let kinds = &aggregations[0].shape.keys;
    rows.sort_by(|left, right| {
        let by_value = if options.sorts_by_key {
            Ordering::Equal
        } else {
            left.ranks.cmp(&right.ranks)
        };
        by_value.then_with(|| compare_keys(left, right, kinds, options.first_sort_key))
    });
    if options.sorts_in_reverse {
        rows.reverse();
    }
    rows
}

/// Prints aggregations that have keys of the same types, with a row for each key that any has.
pub fn print_aggregations(
    aggregations: &[&Aggregation],
    format: Option<&DFormat>,
    options: &DOptions,
    out: &mut Vec<u8>,
) {
    let missing = Accumulator::default();
    for Row { key, .. } in sorted_rows(aggregations, options) {
        // Draws a histogram, and gives any other value to be written.
        let draw_or_give = |aggregation: &Aggregation, out: &mut Vec<u8>| {
            let entry = aggregation.entries.get(key).unwrap_or(&missing);
            let AggregatingFunction::Histogram(scale) = &aggregation.shape.function else {
                return Some(
                    (entry.value(&aggregation.shape.function) as i64)
                        .wrapping_div(aggregation.divisor),
                );
            };
            scale.draw(&entry.buckets, aggregation.divisor, out);
            None
        };
        if let Some(format) = format {
            // Conversions beyond the last aggregation print that one again.
            let mut index = 0;
            format.write(key, options, out, |conversion, out| {
                if let Some(value) = draw_or_give(aggregations[index], out) {
                    conversion.write(&value.into(), options, out);
                }
                index = (index + 1).min(aggregations.len() - 1);
            });
            continue;
        }
        for (kind, part) in aggregations[0].shape.keys.iter().zip(key) {
            kind.write_key(part, options, out);
        }
        for aggregation in aggregations {
            if let Some(value) = draw_or_give(aggregation, out) {
                // Writing to a vector cannot fail.
                let _ = write!(out, " {value:16}");
            }
        }
        out.push(b'\n');
    }
}
