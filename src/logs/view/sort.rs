//! A stable sort of more lines than fit in memory.
//!
//! It is an external merge sort. Lines are gathered until they fill a run, which is sorted and
//! appended to one temporary file. At the end all runs are merged at once. A log that fits in one
//! run needs no file.

use crate::show::Error;
use std::cmp::Reverse;
use std::collections::BinaryHeap;
use std::fs::File;
use std::io::{self, BufReader, BufWriter, Read, Seek, Write};
use std::{ops::Range, os::unix::fs::FileExt};

/// The merge needs `READ_BYTES` for each run, so a log of 100 GB takes about 100 MB.
pub const RUN_BYTES: usize = 16 << 20;
const READ_BYTES: usize = 16 << 10;
const WRITE_BYTES: usize = 64 << 10;

/// Consecutive lines that have one time, and are sorted as one.
struct LineGroup {
    time: u128,
    /// In `Sorter::text`, with the last newline.
    range: Range<usize>,
}

pub struct Sorter {
    run_bytes: usize,
    /// The lines of the current run.
    text: Vec<u8>,
    groups: Vec<LineGroup>,
    /// The earlier runs. Each line is stored as its time, its length and its bytes.
    file: Option<File>,
    /// Where each of them lies in the file.
    runs: Vec<Range<u64>>,
}

/// The next line of a run. Of two with one time, that of the earlier run comes first.
#[derive(PartialEq, Eq, PartialOrd, Ord)]
struct RunHead {
    time: u128,
    run: usize,
}

impl Sorter {
    pub fn new(run_bytes: usize) -> Sorter {
        Sorter {
            run_bytes,
            text: Vec::new(),
            groups: Vec::new(),
            file: None,
            runs: Vec::new(),
        }
    }

    /// Adds a line, which holds no newline. Returns whether a run was written.
    pub fn add(&mut self, time: u128, line: &[u8]) -> io::Result<bool> {
        let start = self.text.len();
        self.text.extend_from_slice(line);
        self.text.push(b'\n');
        let end = self.text.len();
        match self.groups.last_mut() {
            Some(last) if last.time == time => last.range.end = end,
            _ => self.groups.push(LineGroup {
                time,
                range: start..end,
            }),
        }
        let is_full = self.text.len() + size_of_val(&self.groups[..]) >= self.run_bytes;
        if is_full {
            self.write_run()?;
        }
        Ok(is_full)
    }

    /// Hands all the lines to `emit`, in order.
    pub fn finish(mut self, mut emit: impl FnMut(&[u8]) -> io::Result<()>) -> Result<(), Error> {
        if self.file.is_some() {
            self.write_run().map_err(Error::Scratch)?;
        }
        if let Some(file) = &self.file {
            return merge(file, &self.runs, emit);
        }
        self.groups.sort_by_key(|group| group.time);
        for group in &self.groups {
            for line in group.lines(&self.text) {
                emit(line)?;
            }
        }
        Ok(())
    }

    fn write_run(&mut self) -> io::Result<()> {
        let file = match &mut self.file {
            Some(file) => file,
            None => self.file.insert(tempfile::tempfile()?),
        };
        let mut out = BufWriter::with_capacity(WRITE_BYTES, file);
        let start = out.stream_position()?;
        self.groups.sort_by_key(|group| group.time);
        for group in &self.groups {
            for line in group.lines(&self.text) {
                out.write_all(&group.time.to_le_bytes())?;
                out.write_all(&(line.len() as u32).to_le_bytes())?;
                out.write_all(line)?;
            }
        }
        // Asking for the position also writes out the buffer.
        self.runs.push(start..out.stream_position()?);
        self.text.clear();
        self.groups.clear();
        Ok(())
    }
}

impl LineGroup {
    fn lines<'t>(&self, text: &'t [u8]) -> impl Iterator<Item = &'t [u8]> {
        text[self.range.start..self.range.end - 1].split(|&byte| byte == b'\n')
    }
}

fn merge(
    file: &File,
    runs: &[Range<u64>],
    mut emit: impl FnMut(&[u8]) -> io::Result<()>,
) -> Result<(), Error> {
    let mut readers = Vec::new();
    let mut heads = BinaryHeap::new();
    for (run, range) in runs.iter().enumerate() {
        let mut reader = RunReader::new(file, range.clone());
        if let Some(time) = reader.read_time().map_err(Error::Scratch)? {
            heads.push(Reverse(RunHead { time, run }));
        }
        readers.push(reader);
    }
    let mut line = Vec::new();
    while let Some(Reverse(head)) = heads.pop() {
        let reader = &mut readers[head.run];
        let mut next_time = Some(head.time);
        // The lines of one record have one time, and need not go through the heap one by one.
        while next_time == Some(head.time) {
            reader.read_line(&mut line).map_err(Error::Scratch)?;
            emit(&line)?;
            next_time = reader.read_time().map_err(Error::Scratch)?;
        }
        if let Some(time) = next_time {
            heads.push(Reverse(RunHead { time, ..head }));
        }
    }
    Ok(())
}

/// Part of a file, which is read without moving the file's own position.
struct FileSection<'f> {
    file: &'f File,
    unread: Range<u64>,
}

impl Read for FileSection<'_> {
    fn read(&mut self, into: &mut [u8]) -> io::Result<usize> {
        let len = into
            .len()
            .min((self.unread.end - self.unread.start) as usize);
        let read = self.file.read_at(&mut into[..len], self.unread.start)?;
        self.unread.start += read as u64;
        Ok(read)
    }
}

/// Reads one run: a time, then its line, and so on.
struct RunReader<'f>(BufReader<FileSection<'f>>);

impl RunReader<'_> {
    fn new(file: &File, unread: Range<u64>) -> RunReader<'_> {
        RunReader(BufReader::with_capacity(
            READ_BYTES,
            FileSection { file, unread },
        ))
    }

    /// `None` at the end of the run.
    fn read_time(&mut self) -> io::Result<Option<u128>> {
        if self.0.buffer().is_empty() && self.0.get_ref().unread.is_empty() {
            return Ok(None);
        }
        let mut time = [0; size_of::<u128>()];
        self.0.read_exact(&mut time)?;
        Ok(Some(u128::from_le_bytes(time)))
    }

    fn read_line(&mut self, line: &mut Vec<u8>) -> io::Result<()> {
        let mut len = [0; size_of::<u32>()];
        self.0.read_exact(&mut len)?;
        line.resize(u32::from_le_bytes(len) as usize, 0);
        self.0.read_exact(line)
    }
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
