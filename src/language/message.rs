//! The messages that an agent leaves in its mailbox. `agents/messages.c` writes them.
//!
//! The script's process can write over its mailbox, so nothing in them is trusted.

/// "stepdiff", as the first argument of the `getpid` that is the doorbell.
pub const DOORBELL: u64 = u64::from_le_bytes(*b"stepdiff");
/// The answer about a function that is not traced.
pub const NOT_TRACED: u32 = 0;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum MessageKind {
    /// The four kinds of event. Their strings name their variables, each after a letter for its role.
    Statement,
    Call,
    Return,
    Raise,
    /// An error ends the script. Its one variable is the error.
    Uncaught,
    /// Asks whether a function is traced. Its strings are the file and the name, and its `part` is 1
    /// if the function is of the main script.
    Function,
    /// Its strings are the name and, if that is set, the value. Its capture is the hash of a value that
    /// was cut.
    Getenv,
    /// Its string says why events are missing.
    Gap,
}

/// By their numbers, from 1.
const KINDS: [MessageKind; 8] = [
    MessageKind::Statement,
    MessageKind::Call,
    MessageKind::Return,
    MessageKind::Raise,
    MessageKind::Uncaught,
    MessageKind::Function,
    MessageKind::Getenv,
    MessageKind::Gap,
];

#[derive(Clone, Copy, Debug)]
pub struct AgentMessage<'w> {
    pub kind: MessageKind,
    /// The answer that was given about its function. An error that has `NOT_TRACED` stands at the
    /// innermost traced statement.
    pub function: u32,
    pub line: u32,
    /// No other live frame of the thread has it.
    pub frame: u64,
    pub ticks: u64,
    /// Tells apart the statements of one line, and rises in the order in which they run.
    pub part: u32,
    /// One slot for each variable.
    pub capture: &'w [u64],
    string_words: &'w [u64],
    string_bytes: usize,
}

impl<'w> AgentMessage<'w> {
    /// Takes the first message off `words`. `None` if they do not start with a whole one.
    pub fn take(words: &mut &'w [u64]) -> Option<AgentMessage<'w>> {
        let halves = |word: u64| (word as u32, (word >> 32) as u32);
        let (&[sizes, place, frame, ticks, last], _) = words.split_first_chunk()?;
        const HEADER_WORDS: usize = 5;
        let ((kind, length), (function, line)) = (halves(sizes), halves(place));
        let (part, string_bytes) = halves(last);
        let string_bytes = string_bytes as usize;
        let body = words.get(HEADER_WORDS..length as usize)?;
        let capture_words = body.len().checked_sub(string_bytes.div_ceil(8))?;
        let (capture, string_words) = body.split_at(capture_words);
        let kind = *KINDS.get((kind as usize).checked_sub(1)?)?;
        *words = &words[length as usize..];
        Some(AgentMessage {
            kind,
            function,
            line,
            frame,
            ticks,
            part,
            capture,
            string_words,
            string_bytes,
        })
    }

    /// Its strings as they lie in the message, padded with zeros. Equal strings give equal words.
    pub fn string_words(&self) -> &'w [u64] {
        self.string_words
    }

    pub fn strings(&self) -> Vec<Vec<u8>> {
        let all = self.string_words.iter().flat_map(|word| word.to_le_bytes());
        let mut strings = Vec::new();
        let mut string = Vec::new();
        for byte in all.take(self.string_bytes) {
            if byte == 0 {
                strings.push(std::mem::take(&mut string));
            } else {
                string.push(byte);
            }
        }
        strings
    }
}

#[test]
fn a_message_that_claims_more_than_there_is_is_refused() {
    let gap = |length: u64, string_bytes: u64| {
        let words = [
            8 | length << 32,
            0,
            0,
            0,
            string_bytes << 32,
            u64::from(b'x'),
        ];
        AgentMessage::take(&mut &words[..]).map(|message| message.strings())
    };
    assert_eq!(gap(6, 2), Some(vec![b"x".to_vec()]));
    for (length, string_bytes) in [(7, 2), (0, 0), (4, 0), (6, 9)] {
        assert_eq!(gap(length, string_bytes), None);
    }
}
