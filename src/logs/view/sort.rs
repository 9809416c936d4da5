//! A stable sort of more lines than fit in memory: sorted runs in one temporary file, then one merge.

use super::Error;
use std::cmp::Reverse;
use std::collections::BinaryHeap;
use std::fs::File;
use std::io::{self, BufReader, BufWriter, Read, Seek, Write};
use std::{ops::Range, os::unix::fs::FileExt};

/// The merge needs `READ_BYTES` for each run, so a log of 100 GB takes about 100 MB.
pub const RUN_BYTES: usize = 16 << 20;
const READ_BYTES: usize = 16 << 10;

/// Consecutive lines of one time.
struct Stretch {
    time: u128,
    text: Range<usize>,
}

pub struct Sorter {
    run_bytes: usize,
    text: Vec<u8>,
    stretches: Vec<Stretch>,
    /// Each line of a run is its time, its length and its bytes.
    file: Option<File>,
    runs: Vec<Range<u64>>,
}

impl Sorter {
    pub fn new(run_bytes: usize) -> Sorter {
        Sorter {
            run_bytes,
            text: Vec::new(),
            stretches: Vec::new(),
            file: None,
            runs: Vec::new(),
        }
    }

    /// `line` holds no newline. Returns whether a run was written.
    pub fn add(&mut self, time: u128, line: &[u8]) -> io::Result<bool> {
        let start = self.text.len();
        self.text.extend_from_slice(line);
        self.text.push(b'\n');
        match self.stretches.last_mut().filter(|last| last.time == time) {
            Some(last) => last.text.end = self.text.len(),
            None => self.stretches.push(Stretch {
                time,
                text: start..self.text.len(),
            }),
        }
        let is_full = self.text.len() + size_of_val(&self.stretches[..]) >= self.run_bytes;
        if is_full {
            self.spill()?;
        }
        Ok(is_full)
    }

    pub fn finish(mut self, mut emit: impl FnMut(&[u8]) -> io::Result<()>) -> Result<(), Error> {
        if self.runs.is_empty() {
            return Ok(
                sorted(&mut self.stretches, &self.text).try_for_each(|(_, line)| emit(line))?
            );
        }
        self.spill().map_err(Error::Scratch)?;
        let open = |file| {
            self.runs.iter().map(move |left| {
                BufReader::with_capacity(
                    READ_BYTES,
                    Run {
                        file,
                        left: left.clone(),
                    },
                )
            })
        };
        let mut runs: Vec<_> = self.file.iter().flat_map(open).collect();
        let mut heads = BinaryHeap::new();
        for (index, run) in runs.iter_mut().enumerate() {
            heads.extend(next_time(run)?.map(|time| Reverse((time, index))));
        }
        let mut line = Vec::new();
        while let Some(Reverse((time, index))) = heads.pop() {
            let mut next = Some(time);
            while next == Some(time) {
                read_line(&mut runs[index], &mut line).map_err(Error::Scratch)?;
                emit(&line)?;
                next = next_time(&mut runs[index])?;
            }
            heads.extend(next.map(|time| Reverse((time, index))));
        }
        Ok(())
    }

    fn spill(&mut self) -> io::Result<()> {
        let file = match &mut self.file {
            Some(file) => file,
            none => none.insert(tempfile::tempfile()?),
        };
        let mut out = BufWriter::with_capacity(1 << 16, file);
        for (time, line) in sorted(&mut self.stretches, &self.text) {
            out.write_all(&time.to_le_bytes())?;
            out.write_all(&(line.len() as u32).to_le_bytes())?;
            out.write_all(line)?;
        }
        self.runs
            .push(self.runs.last().map_or(0, |run| run.end)..out.stream_position()?);
        self.text.clear();
        self.stretches.clear();
        Ok(())
    }
}

fn sorted<'a>(
    stretches: &'a mut [Stretch],
    text: &'a [u8],
) -> impl Iterator<Item = (u128, &'a [u8])> {
    stretches.sort_by_key(|stretch| stretch.time);
    stretches.iter().flat_map(|Stretch { time, text: range }| {
        text[range.start..range.end - 1]
            .split(|&byte| byte == b'\n')
            .map(|line| (*time, line))
    })
}

struct Run<'f> {
    file: &'f File,
    left: Range<u64>,
}

impl Read for Run<'_> {
    fn read(&mut self, into: &mut [u8]) -> io::Result<usize> {
        let len = into.len().min((self.left.end - self.left.start) as usize);
        let read = self.file.read_at(&mut into[..len], self.left.start)?;
        self.left.start += read as u64;
        Ok(read)
    }
}

fn next_time(run: &mut BufReader<Run>) -> Result<Option<u128>, Error> {
    if run.buffer().is_empty() && run.get_ref().left.is_empty() {
        return Ok(None);
    }
    let mut time = [0; 16];
    run.read_exact(&mut time).map_err(Error::Scratch)?;
    Ok(Some(u128::from_le_bytes(time)))
}

fn read_line(run: &mut impl Read, line: &mut Vec<u8>) -> io::Result<()> {
    let mut len = [0; 4];
    run.read_exact(&mut len)?;
    line.resize(u32::from_le_bytes(len) as usize, 0);
    run.read_exact(line)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn many_runs_merge_as_a_stable_sort_in_memory_would() {
        let mut lines: Vec<(u128, String)> = (0..3000)
            .map(|n| {
                (
                    n / 3 * 7919 % 101,
                    "x".repeat(n as usize % 5) + &n.to_string(),
                )
            })
            .collect();
        let mut sorter = Sorter::new(500);
        let runs = lines
            .iter()
            .filter(|(time, line)| sorter.add(*time, line.as_bytes()).unwrap())
            .count();
        assert!(runs > 50);
        let mut merged = Vec::new();
        sorter
            .finish(|line| {
                str::from_utf8(line)
                    .map(|line| merged.push(line.to_owned()))
                    .map_err(io::Error::other)
            })
            .unwrap();
        lines.sort_by_key(|&(time, _)| time);
        assert_eq!(
            merged,
            lines.into_iter().map(|(_, line)| line).collect::<Vec<_>>()
        );
    }
}
