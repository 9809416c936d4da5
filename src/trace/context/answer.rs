//! The answers of the kernel that describe the machine, and that a re-run can be given in place of
//! its own.
//!
//! A new one is a row of `ANSWER_FIELDS`. Its call must also have a row in
//! `attach/target/context/input.rs`.

use crate::base::Bytes;
use std::mem::offset_of;

/// One field of what a system call gives back.
#[derive(Debug, PartialEq, Eq)]
pub struct AnswerField {
    /// The modern form of the call.
    pub number: i64,
    /// As a report names it. No two fields have the same name.
    pub name: &'static str,
    pub place: AnswerPlace,
    format: AnswerFormat,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum AnswerPlace {
    /// The call's own result.
    Result,
    /// In the structure that an argument points at.
    Field {
        argument: usize,
        offset: usize,
        len: usize,
    },
    /// In the buffer that an argument points at. The call's result is its length.
    Buffer { argument: usize },
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum AnswerFormat {
    Text,
    Decimal,
    Hexadecimal,
    Size,
    CpuSet,
}

/// The length of each field of `struct utsname`.
const NAME_BYTES: usize = 65;
const WORD_BYTES: usize = 8;

const fn field(argument: usize, offset: usize, len: usize) -> AnswerPlace {
    AnswerPlace::Field {
        argument,
        offset,
        len,
    }
}

pub static ANSWER_FIELDS: [AnswerField; 9] = [
    AnswerField {
        number: libc::SYS_uname,
        name: "the host name",
        place: field(0, offset_of!(libc::utsname, nodename), NAME_BYTES),
        format: AnswerFormat::Text,
    },
    AnswerField {
        number: libc::SYS_uname,
        name: "the kernel's release",
        place: field(0, offset_of!(libc::utsname, release), NAME_BYTES),
        format: AnswerFormat::Text,
    },
    AnswerField {
        number: libc::SYS_uname,
        name: "the machine's type",
        place: field(0, offset_of!(libc::utsname, machine), NAME_BYTES),
        format: AnswerFormat::Text,
    },
    AnswerField {
        number: libc::SYS_sched_getaffinity,
        name: "the set of CPUs",
        place: AnswerPlace::Buffer { argument: 2 },
        format: AnswerFormat::CpuSet,
    },
    AnswerField {
        number: libc::SYS_sysinfo,
        name: "the total memory",
        place: field(0, offset_of!(libc::sysinfo, totalram), WORD_BYTES),
        format: AnswerFormat::Size,
    },
    AnswerField {
        number: libc::SYS_statfs,
        name: "the type of the file system",
        place: field(1, offset_of!(libc::statfs, f_type), WORD_BYTES),
        format: AnswerFormat::Hexadecimal,
    },
    AnswerField {
        number: libc::SYS_statfs,
        name: "the number of free blocks",
        place: field(1, offset_of!(libc::statfs, f_bavail), WORD_BYTES),
        format: AnswerFormat::Decimal,
    },
    AnswerField {
        number: libc::SYS_getuid,
        name: "the user id",
        place: AnswerPlace::Result,
        format: AnswerFormat::Decimal,
    },
    AnswerField {
        number: libc::SYS_geteuid,
        name: "the effective user id",
        place: AnswerPlace::Result,
        format: AnswerFormat::Decimal,
    },
];

impl AnswerField {
    pub fn named(name: &str) -> Option<&'static AnswerField> {
        ANSWER_FIELDS.iter().find(|field| field.name == name)
    }

    /// The fields of the call with this number.
    pub fn of_call(number: i64) -> impl Iterator<Item = &'static AnswerField> {
        ANSWER_FIELDS
            .iter()
            .filter(move |field| field.number == number)
    }

    /// The form in which a value is stored and compared: without the zeros at its end, whose number
    /// depends on the buffer.
    pub fn trimmed(raw: &[u8]) -> Bytes {
        let len = raw.iter().rposition(|&byte| byte != 0);
        raw[..len.map_or(0, |last| last + 1)].into()
    }

    /// A trimmed value as a number.
    pub fn number_in(value: &[u8]) -> u64 {
        let mut word = [0; WORD_BYTES];
        let len = value.len().min(WORD_BYTES);
        word[..len].copy_from_slice(&value[..len]);
        u64::from_le_bytes(word)
    }

    /// A trimmed value as a report shows it, escaped for a terminal.
    pub fn show(&self, value: &Bytes) -> String {
        let number = AnswerField::number_in(value);
        match self.format {
            AnswerFormat::Text => format!("\"{value}\""),
            AnswerFormat::Decimal => number.to_string(),
            AnswerFormat::Hexadecimal => format!("{number:#x}"),
            AnswerFormat::Size => indicatif::HumanBytes(number).to_string(),
            AnswerFormat::CpuSet => match value.iter().map(|byte| byte.count_ones()).sum() {
                1u32 => "1 CPU".to_owned(),
                count => format!("{count} CPUs"),
            },
        }
    }
}
