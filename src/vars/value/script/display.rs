//! A script's values as text in its language's syntax. Whatever comes from the target is escaped.

use super::syntax::{ScriptLanguage, ValueSyntax, WrittenForm};
use crate::base::escaped;
use crate::vars::value::tree::{Absence, Data, Field, Rest, Value};
use crate::vars::value::types::UNKNOWN_LEN;
use ScriptLanguage::{Lua, Perl, Python, Shell};
use std::fmt::{self, Display, Formatter, Write};
use std::sync::LazyLock;

/// A value, and the syntax in which to write it.
pub struct InSyntax<'v>(pub &'v Value, pub ValueSyntax);

impl Display for InSyntax<'_> {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        let InSyntax(value, syntax) = *self;
        let language = syntax.language;
        match &value.data {
            Data::Absent(Absence::CutShort) => f.write_str("..."),
            Data::Literal(text) => f.write_str(&escaped(text)),
            Data::Bool(true) if language == Python => f.write_str("True"),
            Data::Bool(false) if language == Python => f.write_str("False"),
            Data::Bool(truth) => write!(f, "{truth}"),
            Data::Signed(number) => write!(f, "{number}"),
            Data::Unsigned(number) => write!(f, "{number}"),
            Data::Float(number) if number.is_nan() => f.write_str("nan"),
            // Perl has one kind of number. In the others, 1.0 is not 1.
            Data::Float(number) if language == Perl && number.abs() < 1e15 => write!(f, "{number}"),
            Data::Float(number) => write!(f, "{number:?}"),
            Data::Text { bytes, rest, .. } => write_text(f, syntax, bytes, *rest),
            Data::List { items, len } => write_list(f, syntax, items, *len),
            Data::Map { entries, len, .. } => write_map(f, syntax, entries, *len),
            Data::Struct { name, fields, .. } => {
                write_object(f, language, name.as_deref().unwrap_or_default(), fields)
            }
            _ => f.write_str("<not captured>"),
        }
    }
}

fn part(value: &Value, language: ScriptLanguage) -> InSyntax<'_> {
    let syntax = ValueSyntax::of(value.ty).unwrap_or(ValueSyntax::usual(language));
    InSyntax(value, syntax)
}

/// Writes the items, and says so if the whole has more of them.
fn write_items<T>(
    f: &mut Formatter<'_>,
    language: ScriptLanguage,
    items: &[T],
    len: u64,
    write_item: impl Fn(&mut Formatter<'_>, &T) -> fmt::Result,
) -> fmt::Result {
    let mut separator = "";
    for item in items {
        f.write_str(separator)?;
        separator = if language == Shell { " " } else { ", " };
        write_item(f, item)?;
    }
    if len > items.len() as u64 {
        write!(f, "{separator}...")?;
        if len != UNKNOWN_LEN {
            write!(f, "({len} items)")?;
        }
    }
    Ok(())
}

fn write_list(
    f: &mut Formatter<'_>,
    syntax: ValueSyntax,
    items: &[Value],
    len: u64,
) -> fmt::Result {
    let language = syntax.language;
    let (open, close) = match (language, syntax.form) {
        (Python, WrittenForm::Parenthesised) if len == 1 && items.len() == 1 => ("(", ",)"),
        (_, WrittenForm::Parenthesised) => ("(", ")"),
        (Lua, _) => ("{", "}"),
        _ => ("[", "]"),
    };
    f.write_str(open)?;
    write_items(f, language, items, len, |f, item| {
        part(item, language).fmt(f)
    })?;
    f.write_str(close)
}

fn write_map(
    f: &mut Formatter<'_>,
    syntax: ValueSyntax,
    entries: &[(Value, Value)],
    len: u64,
) -> fmt::Result {
    let ValueSyntax { language, form } = syntax;
    let (open, close) = match form {
        WrittenForm::Set if len == 0 => return f.write_str("set()"),
        _ if language == Shell || form == WrittenForm::Parenthesised => ('(', ')'),
        _ => ('{', '}'),
    };
    f.write_char(open)?;
    write_items(f, language, entries, len, |f, (key, value)| {
        let (word, key, value) = (as_word(key), part(key, language), part(value, language));
        match (language, word) {
            _ if form == WrittenForm::Set => key.fmt(f),
            (Python, _) => write!(f, "{key}: {value}"),
            (Shell, Some(word)) => write!(f, "[{word}]={value}"),
            (Shell, None) => write!(f, "[{key}]={value}"),
            (Perl, Some(word)) => write!(f, "{word} => {value}"),
            (Perl, None) => write!(f, "{key} => {value}"),
            (Lua, Some(word)) => write!(f, "{word} = {value}"),
            (Lua, None) => write!(f, "[{key}] = {value}"),
        }
    })?;
    f.write_char(close)
}

fn write_object(
    f: &mut Formatter<'_>,
    language: ScriptLanguage,
    class: &str,
    fields: &[Field],
) -> fmt::Result {
    let class = escaped(class);
    if language == Perl {
        f.write_str("bless(")?;
    } else {
        write!(f, "{class}(")?;
    }
    write_items(f, language, fields, 0, |f, (name, value)| {
        if !name.is_empty() {
            write!(f, "{}=", escaped(name))?;
        }
        part(value, language).fmt(f)
    })?;
    if language == Perl {
        write!(f, ", '{class}'")?;
    }
    f.write_char(')')
}

/// A key that needs no quotes.
fn as_word(key: &Value) -> Option<&str> {
    let Data::Text {
        bytes, rest: None, ..
    } = &key.data
    else {
        return None;
    };
    let is_word = bytes.first().is_some_and(|first| !first.is_ascii_digit())
        && bytes
            .iter()
            .all(|byte| byte.is_ascii_alphanumeric() || *byte == b'_');
    str::from_utf8(bytes).ok().filter(|_| is_word)
}

/// Stands for an item that a container lacks.
pub fn missing_item() -> &'static Value {
    static MISSING: LazyLock<Value> = LazyLock::new(|| Value {
        // A literal is written alike in every language.
        ty: ValueSyntax::usual(Python).type_id(),
        data: Data::Literal("<missing>".to_owned()),
    });
    &MISSING
}

/// How a script names the item with this key, in the container that `path` names.
pub fn item_path(path: &str, container: ValueSyntax, key: &Value) -> String {
    let (word, key) = (as_word(key), part(key, container.language));
    match (container.language, word) {
        (Perl, Some(word)) => format!("{}{{{word}}}", perl_subscripted(path, container)),
        (Perl, None) => format!("{}{{{key}}}", perl_subscripted(path, container)),
        (Lua, Some(word)) => format!("{path}.{word}"),
        (Shell, Some(word)) => format!("{path}[{word}]"),
        _ => format!("{path}[{key}]"),
    }
}

/// The same for the item of a list at `index`, which counts from 0.
pub fn index_path(path: &str, container: ValueSyntax, index: usize) -> String {
    match container.language {
        Perl => format!("{}[{index}]", perl_subscripted(path, container)),
        // `$@` is the only list, and its items are `$1` and so on.
        Shell => format!("${}", index + 1),
        Lua => format!("{path}[{}]", index + 1),
        Python => format!("{path}[{index}]"),
    }
}

/// What precedes a subscript in Perl: `$list` for `@list`, and `$self->` for a reference.
fn perl_subscripted(path: &str, container: ValueSyntax) -> String {
    if let Some(name) = path.strip_prefix(['@', '%']) {
        return format!("${name}");
    }
    if container.form == WrittenForm::Parenthesised || path.ends_with([']', '}']) {
        return path.to_owned();
    }
    format!("{path}->")
}

fn write_text(
    f: &mut Formatter<'_>,
    syntax: ValueSyntax,
    bytes: &[u8],
    rest: Option<Rest>,
) -> fmt::Result {
    let is_plain = |byte: &u8| matches!(byte, b' '..=b'~') && !b"\\'".contains(byte);
    let (open, quote) = match syntax.language {
        Python if syntax.form == WrittenForm::Bytes => ("b'", '\''),
        Python => ("'", '\''),
        Shell | Perl if bytes.iter().all(is_plain) => ("'", '\''),
        Shell => ("$'", '\''),
        Perl | Lua => ("\"", '"'),
    };
    f.write_str(open)?;
    for chunk in bytes.utf8_chunks() {
        for c in chunk.valid().chars() {
            write_character(f, syntax, c, quote)?;
        }
        for byte in chunk.invalid() {
            write!(f, "\\x{byte:02x}")?;
        }
    }
    f.write_char(quote)?;
    match rest {
        None => Ok(()),
        Some(Rest::Unknown) => f.write_str("..."),
        Some(Rest::Digest { len, hash }) => write!(f, "...({len} bytes, hash {hash:016x})"),
    }
}

/// All that is not ASCII is escaped, since two texts that differ must also look different.
fn write_character(
    f: &mut Formatter<'_>,
    syntax: ValueSyntax,
    c: char,
    quote: char,
) -> fmt::Result {
    let code = u32::from(c);
    let is_interpolated = syntax.language == Perl && quote == '"' && matches!(c, '$' | '@');
    match c {
        '\n' => f.write_str("\\n"),
        '\r' => f.write_str("\\r"),
        '\t' => f.write_str("\\t"),
        _ if c == quote || c == '\\' || is_interpolated => write!(f, "\\{c}"),
        ' '..='~' => f.write_char(c),
        _ if c.is_ascii() || syntax.form == WrittenForm::Bytes => {
            for byte in c.encode_utf8(&mut [0; 4]).bytes() {
                write!(f, "\\x{byte:02x}")?;
            }
            Ok(())
        }
        _ => match syntax.language {
            Perl => write!(f, "\\x{{{code:x}}}"),
            Lua => write!(f, "\\u{{{code:x}}}"),
            Python | Shell if code <= 0xffff => write!(f, "\\u{code:04x}"),
            Python | Shell => write!(f, "\\U{code:08x}"),
        },
    }
}
