//! Splits a log into words, and gives each the key by which it is compared.

use super::log::Log;
use super::mask::{MaskedSpan, Masks};
use crate::diff::Noise;
use std::ops::Range;
use xxhash_rust::xxh3::xxh3_64;

/// Stands in a key for whatever is masked. UTF-8 never has this byte.
const MASK_BYTE: u8 = 0xff;

pub struct LogWords<'a> {
    pub log: &'a Log,
    /// Where each word is in the text.
    spans: Vec<Range<u32>>,
    /// The hash of each word, after masking.
    pub keys: Vec<u64>,
    /// For each word, a rule that masked part of it.
    pub masked: Vec<Option<Noise>>,
}

impl<'a> LogWords<'a> {
    pub fn split(log: &'a Log, masks: &Masks, ignore_case: bool) -> LogWords<'a> {
        let mut words = LogWords {
            log,
            spans: Vec::new(),
            keys: Vec::new(),
            masked: Vec::new(),
        };
        let mut offset = 0;
        for line in log.text.split_terminator('\n') {
            words.add_line(line.as_bytes(), offset, masks.in_line(line), ignore_case);
            offset += line.len() + 1;
        }
        words
    }

    /// Adds the words of the line that starts at `offset`. White space inside a mask does not end a
    /// word, so a masked date may be padded in any way.
    fn add_line(&mut self, line: &[u8], offset: usize, masks: Vec<MaskedSpan>, ignore_case: bool) {
        let mut masks = masks.into_iter().peekable();
        let mut key = Vec::new();
        let mut at = 0;
        while at < line.len() {
            let start = at;
            let mut rule = None;
            key.clear();
            while at < line.len() {
                if let Some(mask) = masks.next_if(|mask| mask.span.start <= at) {
                    // A mask that starts earlier overlaps the one before, and only extends it.
                    if mask.span.start == at {
                        key.push(MASK_BYTE);
                    }
                    at = at.max(mask.span.end);
                    rule = Some(mask.rule);
                } else if matches!(line[at], b' ' | b'\t' | b'\x0b' | b'\x0c') {
                    break;
                } else {
                    key.push(line[at]);
                    at += 1;
                }
            }
            if at > start {
                self.spans
                    .push((offset + start) as u32..(offset + at) as u32);
                self.keys.push(hash(&key, ignore_case));
                self.masked.push(rule);
            }
            at += 1;
        }
    }

    pub fn word(&self, index: usize) -> &'a str {
        self.text_of(index..index + 1)
    }

    /// The text from the start of the first of these words to the end of the last.
    pub fn text_of(&self, words: Range<usize>) -> &'a str {
        if words.is_empty() {
            return "";
        }
        &self.log.text[self.start(words.start)..self.end(words.end - 1)]
    }

    /// The white space before a word, or before the end of the text.
    pub fn space_before(&self, index: usize) -> &'a str {
        let start = if index == 0 { 0 } else { self.end(index - 1) };
        &self.log.text[start..self.start(index)]
    }

    /// A function from the index of a word to the number of its line. It counts on from where it
    /// last was, so it must be asked in rising order.
    pub fn line_counter(&self) -> impl FnMut(usize) -> u32 {
        let text = self.log.text.as_bytes();
        let mut counted_to = 0;
        let mut line = 1;
        move |index| {
            // The end of the text counts as part of the last line.
            let start = self.start(index).min(text.len().saturating_sub(1));
            line += memchr::memchr_iter(b'\n', &text[counted_to..start]).count() as u32;
            counted_to = start;
            line
        }
    }

    /// The index after the last word's gives the end of the text.
    fn start(&self, index: usize) -> usize {
        match self.spans.get(index) {
            Some(span) => span.start as usize,
            None => self.log.text.len(),
        }
    }

    fn end(&self, index: usize) -> usize {
        self.spans[index].end as usize
    }
}

fn hash(key: &[u8], ignore_case: bool) -> u64 {
    if ignore_case {
        return xxh3_64(String::from_utf8_lossy(key).to_lowercase().as_bytes());
    }
    xxh3_64(key)
}
