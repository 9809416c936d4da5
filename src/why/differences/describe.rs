//! Puts a difference into words: both of its values, and what to change.

use super::difference::{Difference, FileAspect, FileDifference, FileRole, OneSidedFailure};
use super::edits::{EditUnit, Edits, Piece};
use crate::base::packages::{self, PackageStatus};
use crate::base::{Bytes, Pair, Side, escaped, hex};
use crate::diff::is_secret_file;
use crate::diff::{HIDDEN, Secrets};
use crate::trace::context::{ClockKind, ContentId, ContextDifference, FileKind, FileState};
use crate::why::run::files::NANOS_PER_SECOND;
use std::path::Path;

/// More of a line or a value would wrap twice in most terminals.
const MAX_QUOTED_CHARS: usize = 160;
/// How many edits, and how many entries of a folder, are shown.
const MOST_SHOWN: usize = 6;

/// All of it is escaped for a terminal.
pub struct Description {
    /// It may have several lines.
    pub detail: String,
    pub advice: Option<String>,
    /// `None` for what is given to the target and inherited from there.
    pub process: Option<String>,
}

/// The edits of a difference that were proved, by their indexes.
pub type ProvedPart<'e> = (&'e Edits, &'e [usize]);

/// `secrets` is `None` if they are to be shown.
pub fn describe(
    difference: &Difference,
    part: Option<ProvedPart>,
    secrets: Option<&Secrets>,
) -> Description {
    let is_secret =
        matches!(difference, Difference::File(it) if is_secret_file(&it.paths.bad.to_string()));
    let edited = part.map(|(edits, chosen)| match secrets {
        Some(_) if is_secret => hidden_edits(edits, chosen),
        _ => describe_edits(edits, chosen, secrets),
    });
    let (detail, advice, process) = match difference {
        Difference::Context(difference) => {
            let values = context_values(difference, secrets);
            let is_variable = matches!(difference, ContextDifference::Variable { .. });
            let absent = if is_variable { "not set" } else { "absent" };
            let lines = [Some(both(&values, absent)), edited];
            let detail = Vec::from_iter(lines.into_iter().flatten()).join("\n");
            let advice = match (difference, part) {
                (ContextDifference::Variable { name, .. }, Some(part)) if values.good.is_some() => {
                    element_advice(name, part, secrets)
                }
                _ => None,
            };
            (
                detail,
                advice.or_else(|| context_advice(difference, &values)),
                None,
            )
        }
        Difference::File(file) => {
            let advice = file_advice(file, edited.is_some());
            let detail = describe_file(file, edited);
            (detail, Some(advice), Some(file.process.clone()))
        }
        Difference::Stdin(read) => {
            let sizes = read
                .each_ref()
                .map(|it| Some(format!("{} bytes", it.len())));
            let detail = edited.unwrap_or_else(|| both(&sizes, ""));
            let advice = "correct what is piped into it".to_owned();
            (format!("standard input: {detail}"), Some(advice), None)
        }
        Difference::Failure(failure) => {
            let advice = failure.reason.as_ref().map(|it| it.advice.clone());
            let process = Some(failure.process.clone());
            (describe_failure(failure), advice, process)
        }
        Difference::Answer {
            field,
            path,
            values,
            process,
        } => {
            let values = values.each_ref().map(|value| Some(field.show(value)));
            let place = path
                .as_ref()
                .map_or(String::new(), |it| format!(" at {it}"));
            let detail = format!("{}{place} is {}", field.name, both(&values, ""));
            (detail, None, Some(process.clone()))
        }
        Difference::Clock { clock, starts } => {
            let values = starts.map(|nanos| Some(clock_reading(*clock, nanos)));
            let detail = format!("{} reads {}", clock.name(), both(&values, ""));
            (detail, None, None)
        }
    };
    Description {
        detail,
        advice,
        process,
    }
}

/// Completes "the cause is …", where the item alone would say little.
pub fn headline(difference: &Difference) -> Option<String> {
    match difference {
        Difference::Failure(failure) => {
            let call = escaped(&failure.swap.syscall);
            let errno = nix::errno::Errno::from_raw(failure.swap.errno);
            let what = match failure.swap.is_fatal {
                true => format!("a fatal call to {call}"),
                false => format!("{errno:?} from {call}"),
            };
            Some(match &failure.reason {
                Some(reason) => format!("{what}: {}", reason.text),
                None if failure.subject.is_empty() => what,
                None => format!("{what} on {}", failure.subject),
            })
        }
        Difference::Answer { field, .. } => Some(field.name.to_owned()),
        Difference::Clock { clock, .. } => Some(format!("the clock {}", clock.name())),
        Difference::Stdin(_) => Some("standard input".to_owned()),
        Difference::Context(_) | Difference::File(_) => None,
    }
}

/// `absent` stands for a value that a side lacks.
fn both(values: &Pair<Option<String>>, absent: &str) -> String {
    let Pair { good, bad } = values.each_ref().map(|it| it.as_deref().unwrap_or(absent));
    format!("{good} in the good run, {bad} in the bad")
}

fn quoted(text: &[u8], secrets: Option<&Secrets>) -> String {
    let hidden = secrets.map_or_else(|| text.into(), |secrets| secrets.hide(text));
    // A terminal shows nothing for a byte order mark.
    let shown = excerpt(hidden.to_string().replace('\u{feff}', "\\u{feff}"));
    format!("\"{shown}\"")
}

/// As much of the text as a report shows.
pub fn excerpt(mut text: String) -> String {
    if let Some((cut, _)) = text.char_indices().nth(MAX_QUOTED_CHARS) {
        text.replace_range(cut.., "…");
    }
    text
}

fn context_values(
    difference: &ContextDifference,
    secrets: Option<&Secrets>,
) -> Pair<Option<String>> {
    match difference {
        ContextDifference::Variable { name, values }
            if secrets.is_some() && crate::trace::context::looks_secret(&name.to_string()) =>
        {
            values
                .each_ref()
                .map(|it| it.as_ref().map(|_| HIDDEN.into()))
        }
        ContextDifference::Variable { values: texts, .. }
        | ContextDifference::Argument { words: texts, .. } => texts
            .each_ref()
            .map(|text| Some(quoted(text.as_ref()?, secrets))),
        ContextDifference::Descriptor { .. } => difference
            .shown()
            .map(|file| file.or(Some("closed".to_owned()))),
        _ => difference.shown(),
    }
}

fn context_advice(difference: &ContextDifference, values: &Pair<Option<String>>) -> Option<String> {
    let item = difference.item();
    Some(match (difference, &values.good, &values.bad) {
        (ContextDifference::Variable { name, .. }, None, _) => format!("unset {name}"),
        (ContextDifference::Variable { name, .. }, Some(good), _) => {
            format!("set {name} to {good}")
        }
        (ContextDifference::Argument { .. }, None, Some(bad)) => format!("leave out {bad}"),
        (ContextDifference::Argument { .. }, Some(good), None) => format!("add {good}"),
        (ContextDifference::Argument { .. }, Some(good), Some(bad)) => {
            format!("pass {good} in place of {bad}")
        }
        (_, Some(good), _) => format!("make {} as in the good run: {good}", item.phrase()),
        (_, None, _) => return None,
    })
}

/// For a list of which one element is enough. The whole list may be too long to show.
fn element_advice(
    name: &Bytes,
    (edits, chosen): ProvedPart,
    secrets: Option<&Secrets>,
) -> Option<String> {
    let &[index] = chosen else {
        return None;
    };
    let texts = edits.pieces[index].texts.each_ref();
    // A blank at the end of a value cuts it into two elements.
    if texts.any(|text| text.as_ref().is_some_and(|it| it.is_empty())) {
        return None;
    }
    Some(
        match texts.map(|text| Some(quoted(text.as_ref()?, secrets))) {
            Pair { good: None, bad } => format!("take {} out of {name}", bad?),
            Pair { good, bad: None } => format!("put {} into {name}", good?),
            Pair { good, bad } => format!("put {} in place of {} in {name}", good?, bad?),
        },
    )
}

fn describe_edits(edits: &Edits, chosen: &[usize], secrets: Option<&Secrets>) -> String {
    let pieces = chosen.iter().map(|&index| &edits.pieces[index]);
    let shown: Vec<&Piece> = pieces.take(MOST_SHOWN).collect();
    let texts = shown.iter().flat_map(|piece| piece.texts.iter().flatten());
    let secrets = secrets.map(|known| known.and_those_in(texts.map(|text| &text[..])));
    let mut lines = Vec::new();
    for piece in shown {
        lines.push(describe_piece(piece, edits.unit, secrets.as_ref()));
    }
    if chosen.len() > MOST_SHOWN {
        lines.push(format!("and {} more", chosen.len() - MOST_SHOWN));
    }
    lines.join("\n")
}

/// For a file that is a secret as a whole.
fn hidden_edits(edits: &Edits, chosen: &[usize]) -> String {
    let position = edits.pieces[chosen[0]].positions.bad;
    let place = match edits.unit {
        EditUnit::Line => format!("line {}", position + 1),
        _ => format!("offset {position}"),
    };
    format!("it differs from {place} on; --show-secrets shows how")
}

fn describe_piece(piece: &Piece, unit: EditUnit, secrets: Option<&Secrets>) -> String {
    let shown = piece.texts.each_ref().map(|text| {
        let text = text
            .as_ref()
            .filter(|it| unit != EditUnit::Byte || !it.is_empty())?;
        Some(match unit {
            EditUnit::Byte if text.len() > MAX_QUOTED_CHARS / 8 => format!("{} bytes", text.len()),
            EditUnit::Byte => format!("0x{}", hex(text)),
            _ => quoted(text.strip_suffix(b"\n").unwrap_or(text), secrets),
        })
    });
    let side = if shown.bad.is_some() {
        Side::Bad
    } else {
        Side::Good
    };
    let position = piece.positions[side];
    let place = match unit {
        EditUnit::Line => format!("line {}", position + 1),
        EditUnit::Byte => format!("offset {position}"),
        EditUnit::Element(_) => format!("element {}", position + 1),
    };
    match (
        &shown[side],
        &shown[side.other()],
        piece.texts.each_ref().map(Option::as_deref),
    ) {
        (Some(own), None, _) => format!("{place} is only in the {} run: {own}", side.name()),
        (
            _,
            _,
            Pair {
                good: Some(good),
                bad: Some(bad),
            },
        ) => {
            let remark = unseen_difference(Pair { good, bad }).unwrap_or_default();
            format!("{place} is {}{remark}", both(&shown, ""))
        }
        _ => place,
    }
}

/// A remark on two lines that look the same in an editor.
fn unseen_difference(lines: Pair<&[u8]>) -> Option<String> {
    const MARK: &[u8] = b"\xef\xbb\xbf";
    let side = Side::BOTH
        .into_iter()
        .max_by_key(|&side| lines[side].len())?;
    let (longer, shorter) = (lines[side], lines[side.other()]);
    let extra = if longer.strip_prefix(MARK) == Some(shorter) {
        "a byte order mark"
    } else if longer.trim_ascii_end() != shorter.trim_ascii_end() {
        return None;
    } else if longer.ends_with(b"\r\n") {
        "a CRLF line end"
    } else if !shorter.ends_with(b"\n") && longer.ends_with(b"\n") {
        "a newline at the end"
    } else {
        "blanks at the end"
    };
    Some(format!(" (the {} run's has {extra})", side.name()))
}

fn describe_file(file: &FileDifference, edited: Option<String>) -> String {
    let values = Pair::of(|side| {
        let state = file.states[side].as_ref()?;
        file_value(file, side, state)
    });
    let subject = match file.aspect {
        FileAspect::Contents => "",
        FileAspect::Mode => "its mode is ",
        FileAspect::Owner => "its owner is ",
        FileAspect::Size => "its size is ",
        FileAspect::Link => "it is a link to ",
        FileAspect::Order => "the order of its entries is ",
        FileAspect::Time => "it was last changed at ",
    };
    let mut lines = Vec::new();
    if file.paths.good != file.paths.bad {
        lines.push(both(
            &file.paths.each_ref().map(|it| Some(it.to_string())),
            "",
        ));
    }
    let has_unknown_contents = file.aspect == FileAspect::Contents && values.good == values.bad;
    lines.push(match edited {
        Some(edited) => edited,
        None if has_unknown_contents => "its contents differ".to_owned(),
        None => format!("{subject}{}", both(&values, "not looked at")),
    });
    lines.join("\n")
}

fn file_value(file: &FileDifference, side: Side, state: &FileState) -> Option<String> {
    let other = file.states[side.other()].as_ref();
    let has_one_size = other.is_some_and(|other| other.size == state.size);
    Some(match file.aspect {
        FileAspect::Contents => match (state.kind, state.size) {
            (None, _) => match &state.link {
                Some(link) => format!("a broken link to {link}"),
                None => "missing".to_owned(),
            },
            (Some(FileKind::Directory), _) => "a folder".to_owned(),
            (_, None) => "there".to_owned(),
            (_, Some(size)) => match (package_of(&file.paths[side], state), state.contents) {
                (Some(package), _) => format!("{size} bytes from {package}"),
                (None, Some(id)) if file.role != FileRole::Data || has_one_size => {
                    format!("{size} bytes with hash {:08x}", id.hash >> 32)
                }
                (None, _) => format!("{size} bytes"),
            },
        },
        FileAspect::Mode => format!("{:04o}", state.mode?),
        FileAspect::Owner => format!("{}:{}", state.owner?.user, state.owner?.group),
        FileAspect::Size => format!("{} bytes", state.size?),
        FileAspect::Link => state.link.as_ref()?.to_string(),
        FileAspect::Order => {
            let entries = state.entries.as_ref()?;
            let names = entries
                .iter()
                .take(MOST_SHOWN)
                .map(|it| it.name.to_string());
            let more = if entries.len() > MOST_SHOWN {
                " …"
            } else {
                ""
            };
            format!("[{}{more}]", Vec::from_iter(names).join(" "))
        }
        FileAspect::Time => clock_reading(ClockKind::Wall, state.modified?),
    })
}

/// A trace with kept files names the package. Otherwise it is looked up here, if the file here is the
/// very one that the run read.
fn package_of(path: &Bytes, state: &FileState) -> Option<String> {
    if let Some(package) = &state.package {
        return Some(escaped(package));
    }
    let (path, root) = (path.as_path(), Path::new("/"));
    let id = state.contents?;
    let is_installed = ["/usr", "/lib", "/bin", "/sbin"]
        .iter()
        .any(|folder| path.starts_with(folder));
    let has_size = path
        .metadata()
        .is_ok_and(|it| it.is_file() && it.len() == id.size);
    if !is_installed || !has_size || ContentId::of(&std::fs::read(path).ok()?) != id {
        return None;
    }
    let package = packages::owner(root, path)?;
    Some(PackageStatus::read(root).with_version(&package))
}

fn file_advice(file: &FileDifference, is_edited: bool) -> String {
    let path = &file.paths.bad;
    let is_missing = |side: Side| {
        file.states[side]
            .as_ref()
            .is_some_and(FileState::is_missing)
    };
    let is_link = file.states.bad.as_ref().is_some_and(|it| it.link.is_some());
    let aspect = match file.aspect {
        FileAspect::Contents if is_missing(Side::Bad) && is_link => {
            return format!("remove the link {path}, or provide what it leads to");
        }
        FileAspect::Contents if is_missing(Side::Bad) => return format!("provide {path}"),
        FileAspect::Contents if is_missing(Side::Good) => return format!("remove {path}"),
        FileAspect::Contents if is_edited => {
            return format!("undo that change in {path}");
        }
        FileAspect::Contents if file.role != FileRole::Data => {
            return format!("use the good run's build in place of {path}");
        }
        FileAspect::Order => return "have the program sort the entries of the folder".to_owned(),
        FileAspect::Contents | FileAspect::Size => "contents",
        FileAspect::Mode => "mode",
        FileAspect::Owner => "owner",
        FileAspect::Link => "target",
        FileAspect::Time => "time",
    };
    format!("give {path} the {aspect} that it has in the good run")
}

fn describe_failure(failure: &OneSidedFailure) -> String {
    let errno = nix::errno::Errno::from_raw(failure.swap.errno);
    let outcome = match failure.swap.is_fatal {
        true => "kills the process with SIGSYS".to_owned(),
        false => format!("fails with {errno:?} ({})", errno.desc()),
    };
    let mut text = format!(
        "{}({}) {outcome} only in the {} run",
        escaped(&failure.swap.syscall),
        failure.subject,
        failure.side.name(),
    );
    if let Some(reason) = &failure.reason {
        text += &format!("\n{}", reason.text);
    }
    text
}

fn clock_reading(clock: ClockKind, nanos: i64) -> String {
    const SECONDS_PER_DAY: f64 = 86_400.0;
    let seconds = nanos / NANOS_PER_SECOND;
    match (clock, jiff::Timestamp::from_second(seconds)) {
        (ClockKind::Wall, Ok(time)) => time.to_string(),
        _ => format!("{seconds} s ({:.1} days)", seconds as f64 / SECONDS_PER_DAY),
    }
}
