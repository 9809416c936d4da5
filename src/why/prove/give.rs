//! How a run is given one side's value of each difference that is not in the context: one arm for each.

use crate::attach::context::{AnswerSwap, ClockSwap, StandIn, Swaps};
use crate::base::{Bytes, Side};
use crate::trace::context::{FileKind, FileState};
use crate::why::differences::{Difference, FileAspect, FileDifference};
use crate::why::run::store::ContentStore;
use std::io;

/// For a stand-in of whose original we know no mode.
const USUAL_MODE: u32 = 0o755;

/// Whether we have what it takes to give a run the value of `giver`.
pub fn can_give(difference: &Difference, giver: Side) -> bool {
    match difference {
        Difference::File(file) => {
            let Some(given) = &file.states[giver] else {
                return false;
            };
            let is_file =
                |state: &FileState| !state.is_missing() && state.kind != Some(FileKind::Directory);
            let replaces_contents = file.aspect == FileAspect::Contents
                && is_file(given)
                && file.states[giver.other()].as_ref().is_some_and(is_file);
            !replaces_contents || given.contents.is_some()
        }
        // A call can be made to fail, but not to succeed.
        Difference::Failure(failure) => failure.side == giver,
        _ => true,
    }
}

/// Whether the value of `giver` is a file whose contents we lack. At best a run can be given an empty
/// one, so the difference is not cleared if that changes nothing.
pub fn lacks_contents(difference: &Difference, giver: Side) -> bool {
    let Difference::File(file) = difference else {
        return false;
    };
    let is_unknown_file = |state: &FileState| {
        !state.is_missing() && state.kind != Some(FileKind::Directory) && state.contents.is_none()
    };
    file.aspect == FileAspect::Contents && file.states[giver].as_ref().is_some_and(is_unknown_file)
}

/// Whether the value is data from the other run, which may steer a program or be code. A failure, a
/// missing file or a reading of a clock is not.
pub fn carries_data(difference: &Difference, giver: Side) -> bool {
    match difference {
        Difference::Context(_) | Difference::Stdin(_) => true,
        Difference::File(file) => {
            let given = file.states[giver].as_ref();
            file.aspect == FileAspect::Link
                || (file.aspect == FileAspect::Contents
                    && given.is_some_and(|state| state.contents.is_some()))
        }
        Difference::Failure(_) | Difference::Answer { .. } | Difference::Clock { .. } => false,
    }
}

/// Adds to `swaps` what gives a run of `base` the value of `giver`, which may be its own. `mixed` are
/// the contents to give a file in place of the giver's.
pub fn give(
    swaps: &mut Swaps,
    difference: &Difference,
    [base, giver]: [Side; 2],
    mixed: Option<&[u8]>,
    store: &ContentStore,
) -> io::Result<()> {
    match difference {
        Difference::File(file) => give_file(swaps, file, [base, giver], mixed, store)?,
        Difference::Failure(failure) if failure.side == giver && giver != base => {
            swaps.failures.push(failure.swap.clone());
        }
        Difference::Answer {
            field,
            path,
            values,
            ..
        } => {
            let answers = &mut swaps.answers;
            answers.retain(|it| it.field != field.name || it.path != *path);
            answers.push(AnswerSwap {
                field: field.name.to_owned(),
                path: path.clone(),
                value: values[giver].clone(),
            });
        }
        &Difference::Clock { clock, starts } => {
            let start = starts[giver];
            swaps.clocks.retain(|it| it.clock != clock);
            swaps.clocks.push(ClockSwap { clock, start });
        }
        // `Sides::hybrid` sees to the first two, which are changed at the exec.
        Difference::Context(_) | Difference::Stdin(_) | Difference::Failure(_) => {}
    }
    Ok(())
}

fn give_file(
    swaps: &mut Swaps,
    file: &FileDifference,
    [base, giver]: [Side; 2],
    mixed: Option<&[u8]>,
    store: &ContentStore,
) -> io::Result<()> {
    let Some(given) = &file.states[giver] else {
        return Ok(());
    };
    let swap = swaps.file(&file.paths[base]);
    match file.aspect {
        FileAspect::Mode => swap.mode = given.mode,
        FileAspect::Owner => swap.owner = given.owner,
        FileAspect::Size => swap.size = given.size,
        FileAspect::Time => swap.modified = given.modified,
        FileAspect::Link => swap.link.clone_from(&given.link),
        FileAspect::Order => {
            let entries = given.entries.iter().flatten();
            swap.order = Some(entries.map(|entry| entry.name.clone()).collect());
        }
        FileAspect::Contents if given.is_missing() && given.link.is_some() => {
            swap.stand_in = Some(StandIn::DanglingLink);
            swap.link.clone_from(&given.link);
        }
        FileAspect::Contents if given.is_missing() => swap.stand_in = Some(StandIn::Missing),
        FileAspect::Contents if given.kind == Some(FileKind::Directory) => {
            swap.stand_in = Some(StandIn::Folder);
        }
        FileAspect::Contents => {
            let id = mixed.map(|bytes| store.put(bytes)).transpose()?;
            let source = id.or(given.contents).map(|id| store.path(id));
            // The mode and the owner are differences of their own, so the file keeps those that it
            // has. Its time goes with its contents, since caches of it go by the time.
            let own = file.states[base].as_ref().filter(|it| !it.is_missing());
            let kept = own.unwrap_or(given);
            swap.owner = swap.owner.or(own.and_then(|state| state.owner));
            swap.stand_in = Some(StandIn::File {
                source: source.transpose()?.map(Bytes::from),
                mode: kept.mode.unwrap_or(USUAL_MODE),
                modified: given.modified,
            });
        }
    }
    Ok(())
}
