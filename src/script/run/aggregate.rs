//! What `<<<` collects, and its histograms, drawn as SystemTap draws them.

use crate::script::limits::HISTOGRAM_MARGIN;
use crate::script::operator::Extractor;
use crate::script::program::HistogramShape;
use std::fmt::Write;

/// The length of the longest bar.
const BAR: u64 = 50;
/// A logarithmic histogram has a bucket for each power of two and each sign, around the one for 0.
const LOG_ZERO: usize = 64;

#[derive(Clone)]
pub struct Aggregate {
    count: i64,
    sum: i128,
    min: i64,
    max: i64,
    first: i64,
    /// The sum of the squared distances from `first`, which are small even for clocks and
    /// addresses. It is `None` once it has overflowed.
    sum_of_squares: Option<i128>,
    pub buckets: Vec<u64>,
}

impl Aggregate {
    pub fn new(first: i64, times: i64, shape: Option<HistogramShape>) -> Aggregate {
        let buckets = vec![0; shape.map_or(0, HistogramShape::buckets)];
        let mut new = Aggregate {
            count: 0,
            sum: 0,
            min: first,
            max: first,
            first,
            sum_of_squares: Some(0),
            buckets,
        };
        new.add(first, times, shape);
        new
    }

    /// Adds the number so many times, which is at least once.
    #[inline]
    pub fn add(&mut self, number: i64, times: i64, shape: Option<HistogramShape>) {
        self.count += times;
        self.sum += i128::from(number) * i128::from(times);
        self.min = self.min.min(number);
        self.max = self.max.max(number);
        let distance = u128::from(number.abs_diff(self.first));
        self.sum_of_squares = self.sum_of_squares.and_then(|sum| {
            sum.checked_add_unsigned((distance * distance).checked_mul(times as u128)?)
        });
        if let Some(shape) = shape {
            self.buckets[shape.bucket_of(number)] += times as u64;
        }
    }

    /// `None` for a variance that does not fit a number.
    pub fn extract(&self, extractor: Extractor) -> Option<i64> {
        let count = i128::from(self.count);
        match extractor {
            Extractor::Count => Some(self.count),
            Extractor::Sum => Some(self.sum as i64),
            Extractor::Min => Some(self.min),
            Extractor::Max => Some(self.max),
            Extractor::Average => Some((self.sum / count) as i64),
            Extractor::Variance if count == 1 => Some(0),
            Extractor::Variance => {
                let distances = self.sum - count * i128::from(self.first);
                let spread = self.sum_of_squares?.checked_mul(count)? - distances.checked_pow(2)?;
                (spread / (count * (count - 1))).try_into().ok()
            }
        }
    }

    /// The histogram as text. A `~` stands for a stretch of empty buckets.
    pub fn draw(&self, shape: HistogramShape, margin: Option<usize>) -> String {
        let shown = |margin| {
            Vec::from_iter(
                (0..self.buckets.len()).filter(|&index| self.is_shown(shape, index, margin)),
            )
        };
        // The usual margin decides where it starts and ends.
        let usual = shown(HISTOGRAM_MARGIN);
        let (first, last) = (
            usual.first().copied().unwrap_or(0),
            usual.last().copied().unwrap_or(0),
        );
        let mut rows = margin.map_or_else(|| (first..=last).collect(), shown);
        rows.retain(|index| (first..=last).contains(index));
        let most = self.buckets.iter().copied().max().unwrap_or(0);
        let label_width = usual
            .iter()
            .map(|&index| shape.label(index).len())
            .fold("value".len(), usize::max);
        let count_per_mark = most.div_ceil(BAR).max(1);
        let count_width = most.to_string().len();
        let mut text = format!(
            "{:>label_width$} |{} count\n",
            "value",
            "-".repeat(BAR as usize)
        );
        for (position, &index) in rows.iter().enumerate() {
            // Writing to a string cannot fail.
            if index
                != if position == 0 {
                    first
                } else {
                    rows[position - 1] + 1
                }
            {
                let _ = writeln!(text, "{:label_width$} ~", "");
            }
            let label = shape.label(index);
            let count = self.buckets[index];
            let bar = "@".repeat((count / count_per_mark) as usize);
            let _ = writeln!(
                text,
                "{label:>label_width$} |{bar:0$} {count:count_width$}",
                BAR as usize
            );
        }
        text + "\n"
    }

    /// Whether a bucket has a count, or is near one that has.
    fn is_shown(&self, shape: HistogramShape, index: usize, margin: usize) -> bool {
        // Buckets for numbers outside the expected range are shown only if they have a count.
        let is_outside = match shape {
            HistogramShape::Log => index < LOG_ZERO && self.min >= 0,
            HistogramShape::Linear { .. } => index == 0 || index == self.buckets.len() - 1,
        };
        let margin = if is_outside { 0 } else { margin };
        self.buckets
            .iter()
            .take(index + margin + 1)
            .skip(index.saturating_sub(margin))
            .any(|&count| count > 0)
    }
}

impl HistogramShape {
    /// The number of buckets. A linear histogram has one for each step from `low` up to and with
    /// `high`, and one more at each end for what lies outside it.
    pub fn buckets(self) -> usize {
        match self {
            HistogramShape::Log => 2 * LOG_ZERO,
            HistogramShape::Linear { low, high, step } => {
                (high.abs_diff(low) / step as u64) as usize + 3
            }
        }
    }

    fn bucket_of(self, number: i64) -> usize {
        let bits = (u64::BITS - number.unsigned_abs().leading_zeros()) as usize;
        match self {
            HistogramShape::Log if number < 0 => LOG_ZERO - bits,
            HistogramShape::Log => LOG_ZERO + bits,
            HistogramShape::Linear { low, .. } if number < low => 0,
            HistogramShape::Linear { low, step, .. } => {
                ((number.abs_diff(low) / step as u64) as usize).min(self.buckets() - 2) + 1
            }
        }
    }

    fn label(self, index: usize) -> String {
        let start =
            |low: i64, step: i64, steps: usize| i128::from(low) + i128::from(step) * steps as i128;
        match self {
            HistogramShape::Log if index < LOG_ZERO => (i64::MIN >> index).to_string(),
            HistogramShape::Log => ((1u64 << (index - LOG_ZERO)) / 2).to_string(),
            HistogramShape::Linear { low, .. } if index == 0 => format!("<{low}"),
            HistogramShape::Linear { low, step, .. } if index == self.buckets() - 1 => {
                format!(">{}", start(low, step, index - 2))
            }
            HistogramShape::Linear { low, step, .. } => start(low, step, index - 1).to_string(),
        }
    }
}
