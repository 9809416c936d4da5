//! Messages, ending the script, indentation, speculation and the terminal.

use super::entry::{Builtin, BuiltinCall, BuiltinNeeds, BuiltinResult, builtin};
use super::state::{Indentation, ShellCommand};
use crate::script::limits::MAX_SPECULATION_BYTES;
use crate::script::value::ScriptValue;

/// The key of `indent()`, which is no thread's.
const ALL_THREADS: i32 = -1;

#[rustfmt::skip]
pub const TABLE: &[Builtin] = &[
    builtin("log(message:string)", "Prints the message and a newline.", |call| call.print([call.text(0), b"\n"].concat())),
    builtin("print_char(byte:long)", "Prints that byte.", |call| call.print([call.long(0) as u8])),
    builtin("warn(message:string)", "Writes `WARNING:` and the message to stderr.", |call| {
        if call.state.is_new_warning(call.text(0)) {
            call.warn(message(call, 0));
        }
        Ok(ScriptValue::NOTHING)
    }),
    builtin("error(message:string)", "Raises an error, which `catch` can take.", |call| Err(message(call, 0))),
    builtin("assert(test:long)", "Raises an error unless the test holds.",
        |call| if call.long(0) == 0 { Err("assertion failed".into()) } else { Ok(ScriptValue::NOTHING) }),
    builtin("assert(test:long, message:string)", "The same, with this message.",
        |call| if call.long(0) == 0 { Err(message(call, 1)) } else { Ok(ScriptValue::NOTHING) }),
    builtin("exit()", "Ends the script once this handler is through; then the `end` probes run.", |call| {
        call.state.exiting = true;
        Ok(ScriptValue::NOTHING)
    }).needs(BuiltinNeeds::Order),
    builtin("abort()", "The same, and leaves this handler at once.", |call| {
        call.state.exiting = true;
        call.state.aborted = true;
        Err("aborted".into())
    }).needs(BuiltinNeeds::Order),
    builtin("system(command:string)", "Runs a shell command once this handler is through, and waits for it.", |call| {
        call.state.commands.push(ShellCommand { line: call.text(0).into(), output_len: call.state.out.len() });
        Ok(ScriptValue::NOTHING)
    }).needs(BuiltinNeeds::Stop("a command should find the thread where the probe fired")),
    builtin("randint:long(n:long)", "A random number from 0 to `n - 1`.", |call| match call.long(0) {
        bound @ 1.. => Ok(call.state.random(bound as u64).into()),
        _ => Err("randint() needs a bound above 0".into()),
    }),

    builtin("thread_indent:string(delta:long)",
        "Microseconds since the thread's depth was 0, its name and id, and a space for each level past the first. \
         A positive `delta` changes the depth before that, and a negative one after.", |call| {
        let who = [call.event.execname, format!("({})", call.event.tid).as_bytes()].concat();
        indent(call, call.event.tid, &who)
    }).needs(BuiltinNeeds::Clock),
    builtin("thread_indent_depth:long(delta:long)", "The number of those spaces.",
        |call| Ok(change_depth(call, call.event.tid).spaces.into())),
    builtin("indent:string(delta:long)", "As `thread_indent`, with no name, and one depth for all threads.",
        |call| indent(call, ALL_THREADS, b"")).needs(BuiltinNeeds::Clock),
    builtin("indent_depth:long(delta:long)", "The number of its spaces.",
        |call| Ok(change_depth(call, ALL_THREADS).spaces.into())).needs(BuiltinNeeds::Order),

    builtin("speculation:long()", "The id of a new buffer for output that may not be wanted.", |call| {
        call.state.last_speculation += 1;
        Ok(call.state.last_speculation.into())
    }).needs(BuiltinNeeds::Order),
    builtin("speculate(id:long, text:string)", "Adds to that buffer.", speculate).needs(BuiltinNeeds::Order),
    builtin("commit(id:long)", "Prints the buffer and empties it.", |call| {
        let text = call.state.speculations.remove(&call.long(0));
        call.print(text.unwrap_or_default())
    }).needs(BuiltinNeeds::Order),
    builtin("discard(id:long)", "Empties the buffer.", |call| {
        call.state.speculations.remove(&call.long(0));
        Ok(ScriptValue::NOTHING)
    }).needs(BuiltinNeeds::Order),

    builtin("ansi_set_color(fg:long)", "Sets the colour of the text, from 30 to 37.", colour),
    builtin("ansi_set_color(fg:long, bg:long)", "Also its background, from 40 to 47.", colour),
    builtin("ansi_set_color(fg:long, bg:long, attribute:long)", "Also 1 for bold, 4 underlined, 5 blinking or 7 reversed.", colour),
    builtin("ansi_set_color2(fg:long, bg:long)", "An older name of `ansi_set_color`.", colour),
    builtin("ansi_set_color3(fg:long, bg:long, attribute:long)", "An older name of `ansi_set_color`.", colour),
    builtin("ansi_reset_color()", "Goes back to the terminal's own colours.", |call| call.print("\x1b[0;0m")),
    builtin("ansi_new_line()", "Prints a newline.", |call| call.print("\n")),
    builtin("ansi_clear_screen()", "Clears the screen and goes to its top.", |call| call.print("\x1b[1;1H\x1b[J")),
    builtin("ansi_cursor_move(x:long, y:long)", "Goes to a column and a row, counted from 1.",
        |call| call.print(format!("\x1b[{};{}H", call.long(1), call.long(0)))),
    builtin("ansi_cursor_save()", "Remembers where the cursor is.", |call| call.print("\x1b[s")),
    builtin("ansi_cursor_restore()", "Goes back there.", |call| call.print("\x1b[u")),
    builtin("ansi_cursor_hide()", "Hides the cursor.", |call| call.print("\x1b[?25l")),
    builtin("ansi_cursor_show()", "Shows the cursor.", |call| call.print("\x1b[?25h")),
];

fn message(call: &BuiltinCall, index: usize) -> String {
    String::from_utf8_lossy(call.text(index)).into_owned()
}

/// What one call of `indent` or `thread_indent` shows.
struct IndentedLine {
    spaces: i64,
    /// Since the depth was 0.
    micros: u64,
}

/// Adds the call's argument to a depth. The line is indented by the greater of the two depths, so
/// that a call and its return line up.
fn change_depth(call: &mut BuiltinCall, key: i32) -> IndentedLine {
    let delta = call.long(0);
    let now = call.event.nanos;
    let indents = &mut call.state.indents;
    let before = indents.remove(&key).unwrap_or(Indentation {
        depth: 0,
        since: now,
    });
    let depth = before.depth.wrapping_add(delta);
    if depth != 0 {
        indents.insert(key, Indentation { depth, ..before });
    }
    let greater = before.depth.saturating_add(delta.max(0));
    IndentedLine {
        spaces: greater.max(1) - 1,
        micros: now.saturating_sub(before.since) / 1000,
    }
}

fn indent(call: &mut BuiltinCall, key: i32, who: &[u8]) -> BuiltinResult {
    let IndentedLine { spaces, micros } = change_depth(call, key);
    let spaces = vec![b' '; (spaces as usize).min(call.state.limits.string_len)];
    call.string([format!("{micros:6} ").as_bytes(), who, b":", &spaces].concat())
}

fn speculate(call: &mut BuiltinCall) -> BuiltinResult {
    let id = call.long(0);
    let text = call.text(1);
    let speculations = &mut call.state.speculations;
    // A function that never returns leaves its speculation behind. The oldest is the likeliest to
    // be one of those, so it is dropped to make room.
    if speculations.len() >= call.state.limits.map_entries && !speculations.contains_key(&id) {
        speculations.pop_first();
    }
    let buffer = speculations.entry(id).or_default();
    if buffer.len() + text.len() > MAX_SPECULATION_BYTES {
        return Err(format!(
            "speculation {id} is full at {} MiB; commit or discard it sooner",
            MAX_SPECULATION_BYTES >> 20
        ));
    }
    buffer.extend_from_slice(text);
    Ok(ScriptValue::NOTHING)
}

fn colour(call: &mut BuiltinCall) -> BuiltinResult {
    let codes = match call
        .arguments
        .iter()
        .map(ScriptValue::long)
        .collect::<Vec<_>>()[..]
    {
        [fg, bg] | [fg, bg, 0] => format!("{bg};{fg}"),
        [fg, bg, attribute] => format!("{bg};{fg};{attribute}"),
        _ => call.long(0).to_string(),
    };
    call.print(format!("\x1b[{codes}m"))
}
