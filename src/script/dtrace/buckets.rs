//! The buckets of `quantize`, `lquantize` and `llquantize`, and their histograms.

use std::io::Write;

/// The length of the longest bar.
const BAR: usize = 40;

/// The most buckets that a scale may have between its ends, as in DTrace.
const MAX_LEVELS: i64 = u16::MAX as i64;

#[derive(Clone, PartialEq)]
pub enum BucketScale {
    /// A bucket for what is below `base`, then `levels` of them, then one for the rest.
    Linear { base: i64, step: i64, levels: usize },
    /// A bucket for each of these magnitudes and each sign, around one for what is smaller. With
    /// `is_bounded`, the outermost are labelled as holding all that is larger.
    Magnitudes { starts: Vec<u64>, is_bounded: bool },
}

impl BucketScale {
    /// `quantize`
    pub fn powers_of_two() -> BucketScale {
        let starts = (0..i64::BITS - 1).map(|power| 1 << power).collect();
        BucketScale::Magnitudes {
            starts,
            is_bounded: false,
        }
    }

    /// `lquantize`
    pub fn linear(base: i64, limit: i64, step: i64) -> Result<BucketScale, String> {
        if i32::try_from(base).is_err() || i32::try_from(limit).is_err() {
            return Err("the bounds must fit in 32 bits".into());
        }
        if !(1..=MAX_LEVELS).contains(&step) {
            return Err(format!("the step must be from 1 to {MAX_LEVELS}"));
        }
        let levels = (limit - base) / step;
        if !(1..=MAX_LEVELS).contains(&levels) {
            return Err(format!(
                "there must be from 1 to {MAX_LEVELS} steps from the lower bound to the upper"
            ));
        }
        Ok(BucketScale::Linear {
            base,
            step,
            levels: levels as usize,
        })
    }

    /// `llquantize`: each power of `factor` from `low` to `high` is divided into `steps`.
    pub fn log_linear(factor: i64, low: i64, high: i64, steps: i64) -> Result<BucketScale, String> {
        if !(2..=MAX_LEVELS).contains(&factor) || !(1..=MAX_LEVELS).contains(&steps) {
            return Err(format!(
                "the factor must be from 2 to {MAX_LEVELS}, and the steps from 1 to {MAX_LEVELS}"
            ));
        }
        let (factor, steps) = (factor as u64, steps as u64);
        let power = |magnitude: i64| factor.checked_pow(u32::try_from(magnitude).ok()?);
        let (Some(first), Some(_), true) = (power(low), power(high.saturating_add(1)), low <= high)
        else {
            return Err("the magnitudes must rise from 0 or more, and the largest value must fit in 64 bits".into());
        };
        let first_whole_range = power(low.max(1) + 1).unwrap_or(0);
        let divides = factor.is_multiple_of(steps)
            || steps.is_multiple_of(factor) && first_whole_range.is_multiple_of(steps);
        if !divides {
            return Err(
                "the steps must divide the factor, or be a multiple of it that divides its powers"
                    .into(),
            );
        }
        let mut starts = vec![first];
        for end in (low + 1..=high + 1).filter_map(power) {
            for step in 1..=steps {
                let start = (u128::from(end) * u128::from(step) / u128::from(steps)) as u64;
                if starts.last() < Some(&start) {
                    starts.push(start);
                }
            }
        }
        Ok(BucketScale::Magnitudes {
            starts,
            is_bounded: true,
        })
    }

    pub fn buckets(&self) -> usize {
        match self {
            BucketScale::Linear { levels, .. } => levels + 2,
            BucketScale::Magnitudes { starts, .. } => 2 * starts.len() + 1,
        }
    }

    #[inline]
    pub fn bucket_of(&self, value: i64) -> usize {
        match self {
            BucketScale::Linear { base, .. } if value < *base => 0,
            BucketScale::Linear { base, step, levels } => {
                ((value.abs_diff(*base) / *step as u64) as usize).min(*levels) + 1
            }
            BucketScale::Magnitudes { starts, .. } => {
                let distance = starts.partition_point(|&start| start <= value.unsigned_abs());
                if value < 0 {
                    starts.len() - distance
                } else {
                    starts.len() + distance
                }
            }
        }
    }

    /// The value that stands for a bucket: its end that is nearer to 0, or on a linear scale its
    /// lower end.
    pub fn value_of(&self, bucket: usize) -> i128 {
        match self {
            BucketScale::Linear { base, .. } if bucket == 0 => i128::from(*base) - 1,
            BucketScale::Linear { base, step, .. } => i128::from(base + step * (bucket as i64 - 1)),
            BucketScale::Magnitudes { starts, .. } => match bucket.cmp(&starts.len()) {
                std::cmp::Ordering::Less => -i128::from(starts[starts.len() - 1 - bucket]),
                std::cmp::Ordering::Equal => 0,
                std::cmp::Ordering::Greater => starts[bucket - starts.len() - 1].into(),
            },
        }
    }

    /// `first` is the first bucket that is shown.
    fn label(&self, bucket: usize, first: usize) -> String {
        let value = self.value_of(bucket);
        let is_last = bucket + 1 == self.buckets();
        match self {
            BucketScale::Linear { base, .. } if bucket == 0 => format!("< {base}"),
            BucketScale::Linear { .. }
            | BucketScale::Magnitudes {
                is_bounded: true, ..
            } if is_last => {
                format!(">= {value}")
            }
            BucketScale::Magnitudes {
                is_bounded: true, ..
            } if bucket == 0 => format!("<= {value}"),
            BucketScale::Magnitudes { starts, .. } if value == 0 && starts[0] > 1 => {
                let quantity = if first < bucket { "abs() " } else { "" };
                format!("{quantity}< {}", starts[0])
            }
            _ => value.to_string(),
        }
    }

    /// Draws the buckets that have a count, and one more on each side. Negative counts have bars to
    /// the left. `counts` is empty if nothing was ever added.
    pub fn draw(&self, counts: &[i64], divisor: i64, out: &mut Vec<u8>) {
        let if_empty = match self {
            BucketScale::Linear { .. } => 1,
            BucketScale::Magnitudes { starts, is_bounded } => {
                starts.len() + usize::from(*is_bounded)
            }
        };
        let first = counts
            .iter()
            .position(|&count| count != 0)
            .unwrap_or(if_empty)
            .saturating_sub(1);
        let last = counts
            .iter()
            .rposition(|&count| count != 0)
            .unwrap_or(if_empty)
            + 1;
        let total: u128 = counts
            .iter()
            .map(|count| u128::from(count.unsigned_abs()))
            .sum();
        let (left_room, right_room) = match (
            counts.iter().any(|&count| count < 0),
            counts.iter().any(|&count| count > 0),
        ) {
            (true, true) => (BAR / 2, BAR / 2),
            (true, false) => (BAR, 0),
            (false, _) => (0, BAR),
        };
        // Writing to a vector cannot fail.
        let _ = writeln!(
            out,
            "\n{:>16}  ------------- Distribution ------------- count    ",
            "value"
        );
        for bucket in first..=last.min(self.buckets() - 1) {
            let count = counts.get(bucket).copied().unwrap_or(0);
            let scaled = u128::from(count.unsigned_abs()) * left_room.max(right_room) as u128;
            let bar = "@".repeat(((2 * scaled + total) / (2 * total).max(1)) as usize);
            let (left, right) = if count < 0 { (&*bar, "") } else { ("", &*bar) };
            let label = self.label(bucket, first);
            let count = count.wrapping_div(divisor);
            let _ = writeln!(
                out,
                "{label:>16} {left:>left_room$}|{right:right_room$} {count:<9}"
            );
        }
    }
}
