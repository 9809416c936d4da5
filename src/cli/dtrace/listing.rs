//! The table of `dtrace -l`.

use crate::base::escaped;
use crate::script::ListedProbe;
use std::io::{self, BufWriter, Write};

pub fn print(mut probes: Vec<ListedProbe>, with_arguments: bool) -> io::Result<()> {
    // The probes of a process have no ids yet, and come last.
    probes.sort_by_key(|probe| probe.id.unwrap_or(u32::MAX));
    probes.dedup_by(|one, other| one.id.is_some() && one.id == other.id);
    let mut out = BufWriter::new(io::stdout().lock());
    writeln!(
        out,
        "{:>5} {:>10} {:>17} {:>33} NAME",
        "ID", "PROVIDER", "MODULE", "FUNCTION"
    )?;
    for ListedProbe {
        id,
        provider,
        module,
        function,
        name,
        arguments,
    } in probes
    {
        let id = id.map_or("-".into(), |id| id.to_string());
        writeln!(
            out,
            "{}",
            escaped(&format!(
                "{id:>5} {provider:>10} {module:>17} {function:>33} {name}"
            ))
        )?;
        if with_arguments {
            for (index, argument) in arguments.iter().enumerate() {
                writeln!(out, "\t\targs[{index}]: {}", escaped(argument))?;
            }
        }
    }
    out.flush()
}
