//! The values of one event, as text.

use crate::trace::{FiredProbe, LastSeen};
use crate::vars::{Value, Variable};

pub struct ShownVariable<'a> {
    pub variable: &'a Variable,
    /// Its name, and `#2` after it if an earlier variable of the event has the same. It is not escaped.
    pub unique_name: String,
    pub value: Value,
    /// For one that is optimised out here, what it was earlier in the call.
    pub last_seen: Option<Value>,
    pub is_global: bool,
}

/// The parameters and locals, and then the globals that the line uses.
pub fn shown_variables<'a>(
    fired: &FiredProbe<'a>,
    last_seen: &mut LastSeen,
) -> Vec<ShownVariable<'a>> {
    let types = fired.hit.stream().trace().types();
    let mut shown = Vec::new();
    for (variables, is_global) in [
        (&fired.probe.variables, false),
        (&fired.probe.globals, true),
    ] {
        for (index, variable) in variables.iter().enumerate() {
            let namesakes = variables[..index]
                .iter()
                .filter(|it| it.name == variable.name);
            shown.push(ShownVariable {
                variable,
                unique_name: match namesakes.count() {
                    0 => variable.name.clone(),
                    count => format!("{}#{}", variable.name, count + 1),
                },
                value: variable.value(types, &fired.hit),
                last_seen: last_seen.value(fired, variable),
                is_global,
            });
        }
    }
    shown
}
