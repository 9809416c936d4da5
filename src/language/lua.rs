//! Lua, as its own program `lua` runs it.

use super::interpreter::{CodeOrigin, Interpreter, constant, starts_with_keyword};
use crate::dwarf::Module;
use crate::vars::ScriptLanguage;
use regex::Regex;
use std::sync::LazyLock;

pub struct Lua;

impl Interpreter for Lua {
    fn language(&self) -> ScriptLanguage {
        ScriptLanguage::Lua
    }

    fn program_name(&self) -> &'static str {
        "lua"
    }

    fn entry_symbols(&self) -> &'static [&'static str] {
        &["luaL_openlibs", "luaL_openselectedlibs"]
    }

    fn version(&self, module: &Module) -> Option<Result<u32, String>> {
        module.symbol_named("lua_sethook")?;
        let text = constant(module, "lua_ident").unwrap_or_default();
        Some(if text.starts_with(b"$LuaVersion: Lua 5.4.") {
            Ok(504)
        } else {
            Err("a Lua other than 5.4".to_owned())
        })
    }

    fn known_versions(&self) -> &'static str {
        "Lua 5.4"
    }

    fn agent(&self) -> &'static [u8] {
        include_bytes!(concat!(env!("OUT_DIR"), "/lua.so"))
    }

    fn is_made_up(&self, file: &str) -> bool {
        matches!(file, "(command line)" | "(string)")
    }

    fn origin(&self, path: &str) -> CodeOrigin {
        if path.contains("/share/lua/") || path.contains("/lib/lua/") {
            CodeOrigin::Package
        } else {
            CodeOrigin::User
        }
    }

    fn starts_loop(&self, line: &str) -> bool {
        starts_with_keyword(line, &["for", "while", "repeat"])
    }

    fn goes_back_without_loop(&self) -> bool {
        true
    }

    fn function_name(&self, definition: &str) -> Option<String> {
        static NAMED: LazyLock<Regex> = LazyLock::new(|| {
            Regex::new(r"function\s+([\w.:]+)|([\w.]+)\s*=\s*function\b").expect("it is valid")
        });
        let found = NAMED.captures(definition)?;
        Some(found.get(1).or(found.get(2))?.as_str().to_owned())
    }
}
