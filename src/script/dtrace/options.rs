//! The options of `-x`, `#pragma D option` and `setopt()`.

use crate::matcher::nearest_names;
use std::ffi::OsString;

/// Options that tune DTrace's buffers, its polling or its compiler, by the kind of their value. We
/// have none of those things, so the value is checked and has no effect.
const IGNORED_SIZES: &str = "aggsize bufsize dynvarsize specsize jstackframes jstackstrsize \
    maxframes stackframes pcapsize lockmem bpflogsize iregs tregs disasm";
const IGNORED_RATES: &str = "aggrate cleanrate statusrate switchrate";
const IGNORED_FLAGS: &str = "destructive errtags grabanon nolibs verbose debug temporal noresolve \
    quietresize knodefs late unodefs";
const IGNORED_WORDS: &str = "amin bufresize evaltime linkmode linktype libdir syslibdir";

/// Options that have an effect. `setopt()` can change those before `strsize`.
const EFFECTIVE: &str = "quiet flowindent rawbytes stackindent aggsortkey aggsortkeypos aggsortpos \
    aggsortrev strsize scratchsize copysize printsize nspec ustackframes bufpolicy argref \
    defaultargs zdefs empty cpp cpppath cppargs define undef incdir stdc version";

/// The release of DTrace for Linux whose language we speak.
const LANGUAGE_VERSION: (u32, u32) = (2, 0);

#[derive(Clone)]
pub struct DOptions {
    pub quiet: bool,
    pub flow_indent: bool,
    pub raw_bytes: bool,
    pub stack_indent: usize,
    /// `aggsortkey`, `aggsortkeypos`, `aggsortpos` and `aggsortrev`.
    pub sorts_by_key: bool,
    pub first_sort_key: usize,
    pub first_sort_value: usize,
    pub sorts_in_reverse: bool,
    /// The most bytes in a string, without its NUL.
    pub string_size: usize,
    /// What one clause may take with `alloca` and `copyin`.
    pub scratch_size: usize,
    /// The most that is copied where the size is not a constant.
    pub copy_size: usize,
    /// The most of an object that `print` shows.
    pub print_size: usize,
    pub speculations: usize,
    pub stack_frames: usize,
    /// `argref`, `defaultargs`, `zdefs` and `empty`.
    pub allows_unused_arguments: bool,
    pub allows_missing_arguments: bool,
    pub allows_no_match: bool,
    pub allows_empty_program: bool,
    pub uses_cpp: bool,
    pub cpp_program: OsString,
    pub cpp_flags: Vec<OsString>,
    /// Leaves out the columns CPU and ID, which differ from run to run.
    pub omits_ids: bool,
}

impl Default for DOptions {
    fn default() -> DOptions {
        DOptions {
            quiet: false,
            flow_indent: false,
            raw_bytes: false,
            stack_indent: 14,
            sorts_by_key: false,
            first_sort_key: 0,
            first_sort_value: 0,
            sorts_in_reverse: false,
            string_size: 256,
            scratch_size: 1 << 20,
            copy_size: 4096,
            print_size: 4096,
            speculations: 1024,
            stack_frames: 100,
            allows_unused_arguments: false,
            allows_missing_arguments: false,
            allows_no_match: false,
            allows_empty_program: false,
            uses_cpp: false,
            cpp_program: "cpp".into(),
            cpp_flags: Vec::new(),
            omits_ids: false,
        }
    }
}

fn lists(names: &str, name: &str) -> bool {
    names.split(' ').any(|known| known == name)
}

impl DOptions {
    /// Applies `name` or `name=value`.
    pub fn apply(&mut self, setting: &str) -> Result<(), String> {
        match setting.split_once('=') {
            Some((name, value)) => self.set(name, Some(value)),
            None => self.set(setting, None),
        }
    }

    /// For `setopt()`.
    pub fn change(&mut self, name: &str, value: Option<&str>) -> Result<(), String> {
        let mut changeable = EFFECTIVE.split(' ').take_while(|known| *known != "strsize");
        if !changeable.any(|known| known == name) && !lists(IGNORED_RATES, name) {
            return Err(format!(
                "`{name}` is no option that can change while the program runs"
            ));
        }
        self.set(name, value)
    }

    fn set(&mut self, name: &str, value: Option<&str>) -> Result<(), String> {
        self.try_set(name, value)
            .map_err(|why| format!("cannot set the option `{name}`: {why}"))
    }

    fn try_set(&mut self, name: &str, value: Option<&str>) -> Result<(), String> {
        let text = || value.ok_or("it needs a value, as in `name=value`");
        let within = |least: usize, most: usize| match size(text()?) {
            Some(size) if (least..=most).contains(&size) => Ok(size),
            _ => Err(format!(
                "it needs a number from {least} to {most}, perhaps with k, m or g"
            )),
        };
        match name {
            "quiet" => self.quiet = flag(value)?,
            "flowindent" => self.flow_indent = flag(value)?,
            "rawbytes" => self.raw_bytes = flag(value)?,
            "stackindent" => self.stack_indent = within(0, 1 << 10)?,
            "aggsortkey" => self.sorts_by_key = flag(value)?,
            "aggsortkeypos" => self.first_sort_key = within(0, 1 << 10)?,
            "aggsortpos" => self.first_sort_value = within(0, 1 << 10)?,
            "aggsortrev" => self.sorts_in_reverse = flag(value)?,
            // A capture gives its length in 16 bits.
            "strsize" => self.string_size = within(2, 32 << 10)?,
            "copysize" => self.copy_size = within(1, 32 << 10)?,
            "scratchsize" => self.scratch_size = within(1, 1 << 30)?,
            "printsize" => self.print_size = within(1, 1 << 30)?,
            "nspec" => self.speculations = within(0, 1 << 20)?,
            "ustackframes" => self.stack_frames = within(1, 1 << 16)?,
            "argref" => self.allows_unused_arguments = flag(value)?,
            "defaultargs" => self.allows_missing_arguments = flag(value)?,
            "zdefs" => self.allows_no_match = flag(value)?,
            "empty" => self.allows_empty_program = flag(value)?,
            "cpp" => self.uses_cpp = flag(value)?,
            "cpppath" => self.cpp_program = text()?.into(),
            "cppargs" => self
                .cpp_flags
                .extend(text()?.split_whitespace().map(OsString::from)),
            "define" => self.cpp_flags.push(format!("-D{}", text()?).into()),
            "undef" => self.cpp_flags.push(format!("-U{}", text()?).into()),
            "incdir" => self.cpp_flags.push(format!("-I{}", text()?).into()),
            "stdc" => match text()? {
                "a" | "c" | "t" => {}
                "s" => self.cpp_flags.push("-traditional-cpp".into()),
                _ => return Err("it is a, c, s or t".into()),
            },
            "version" => check_version(text()?)?,
            // A ring would show only the last of the output. All of it is shown in its place.
            "bufpolicy" if ["switch", "fill", "ring"].contains(&text()?) => {}
            "bufpolicy" => return Err("it is switch, fill or ring".into()),
            _ if lists(IGNORED_SIZES, name) => _ = within(1, usize::MAX)?,
            _ if lists(IGNORED_RATES, name) => {
                _ = period_nanos(text()?).ok_or("it needs a rate such as 10hz or 100ms")?;
            }
            _ if lists(IGNORED_FLAGS, name) || lists(IGNORED_WORDS, name) => {}
            _ => {
                return Err(match nearest_names(name, EFFECTIVE.split(' ')).first() {
                    Some(nearest) => format!("there is no such option; did you mean `{nearest}`?"),
                    None => {
                        format!("there is no such option; those with an effect are {EFFECTIVE}")
                    }
                });
            }
        }
        Ok(())
    }
}

fn flag(value: Option<&str>) -> Result<bool, String> {
    match value.map(str::to_ascii_lowercase).as_deref() {
        None | Some("yes" | "true" | "enable" | "enabled" | "on" | "set" | "1") => Ok(true),
        Some("no" | "false" | "disable" | "disabled" | "off" | "unset" | "0") => Ok(false),
        Some(_) => Err("it is `yes` or `no`".into()),
    }
}

/// A number, and its unit in lower case.
fn split_unit(text: &str) -> Option<(u64, String)> {
    let digits = text.bytes().take_while(u8::is_ascii_digit).count();
    Some((
        text[..digits].parse().ok()?,
        text[digits..].to_ascii_lowercase(),
    ))
}

fn size(text: &str) -> Option<usize> {
    let (number, unit) = split_unit(text)?;
    let power = ["", "k", "m", "g", "t"]
        .iter()
        .position(|known| *known == unit)?;
    usize::try_from(number.checked_mul(1 << (10 * power))?).ok()
}

/// The nanoseconds of a period such as `10ms`, or of a rate such as `97` or `97hz`.
pub fn period_nanos(text: &str) -> Option<u64> {
    const SECOND: u64 = 1_000_000_000;
    let (number, unit) = split_unit(text)?;
    let nanos = match &*unit {
        "" | "hz" => SECOND.checked_div(number)?,
        "ns" | "nsec" => number,
        "us" | "usec" => number.checked_mul(1000)?,
        "ms" | "msec" => number.checked_mul(1_000_000)?,
        "s" | "sec" => number.checked_mul(SECOND)?,
        "m" | "min" => number.checked_mul(60 * SECOND)?,
        "h" | "hour" => number.checked_mul(60 * 60 * SECOND)?,
        "d" | "day" => number.checked_mul(24 * 60 * 60 * SECOND)?,
        _ => return None,
    };
    (nanos > 0).then_some(nanos)
}

fn check_version(text: &str) -> Result<(), String> {
    let mut numbers = text.split('.').map(|number| number.parse::<u32>().ok());
    match (numbers.next().flatten(), numbers.next().unwrap_or(Some(0))) {
        (Some(major), Some(minor)) if (major, minor) <= LANGUAGE_VERSION => Ok(()),
        _ => Err(format!(
            "the latest version is {}.{}",
            LANGUAGE_VERSION.0, LANGUAGE_VERSION.1
        )),
    }
}
