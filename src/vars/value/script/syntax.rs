//! The languages of scripts, and the types that stand for their syntax.

use crate::vars::value::types::TypeId;
use serde::{Deserialize, Serialize};

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum ScriptLanguage {
    Python,
    Shell,
    Perl,
    Lua,
}

impl ScriptLanguage {
    /// A trace stores their positions here, so a new one goes last.
    const ALL: [ScriptLanguage; 4] = [Self::Python, Self::Shell, Self::Perl, Self::Lua];

    /// As JSON has it.
    pub fn name(self) -> &'static str {
        match self {
            ScriptLanguage::Python => "python",
            ScriptLanguage::Shell => "shell",
            ScriptLanguage::Perl => "perl",
            ScriptLanguage::Lua => "lua",
        }
    }
}

/// Tells apart values that are compared alike and written differently.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum WrittenForm {
    Usual,
    /// Python's `b'...'`.
    Bytes,
    /// In parentheses: a tuple, or a Perl array or hash that is not behind a reference.
    Parenthesised,
    Set,
}

const FORMS: [WrittenForm; 4] = [
    WrittenForm::Usual,
    WrittenForm::Bytes,
    WrittenForm::Parenthesised,
    WrittenForm::Set,
];

/// How a script's value is written. It takes the place of a type, as one of the highest type ids,
/// which no trace defines.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct ValueSyntax {
    pub language: ScriptLanguage,
    pub form: WrittenForm,
}

impl ValueSyntax {
    pub fn usual(language: ScriptLanguage) -> ValueSyntax {
        let form = WrittenForm::Usual;
        ValueSyntax { language, form }
    }

    /// `None` for a type of native code.
    pub fn of(id: TypeId) -> Option<ValueSyntax> {
        let index = (u32::MAX - id.0) as usize;
        Some(ValueSyntax {
            language: *ScriptLanguage::ALL.get(index / FORMS.len())?,
            form: FORMS[index % FORMS.len()],
        })
    }

    pub fn is_set(self) -> bool {
        self.form == WrittenForm::Set
    }

    pub fn type_id(self) -> TypeId {
        TypeId(u32::MAX - self.language as u32 * FORMS.len() as u32 - self.form as u32)
    }
}
