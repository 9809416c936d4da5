//! Names that suggest a secret.

/// Whether a variable of this name, in the environment or in the program, probably holds a secret.
pub fn looks_secret(name: &str) -> bool {
    let name = name.to_ascii_lowercase();
    let anywhere = [
        "secret",
        "password",
        "passwd",
        "passphrase",
        "credential",
        "apikey",
        "api_key",
        "private_key",
    ];
    // In a program, `token` and `key` alone are mostly a parser's and a table's.
    let last_word = ["_token", "_key", "_pass", "_pwd", "_auth", "_cookie"];
    anywhere.iter().any(|word| name.contains(word))
        || last_word.iter().any(|word| name.ends_with(word))
}

/// Whether a name in a variable's path, or in a struct that is shown whole, is that of a secret.
pub fn names_secret(text: &str) -> bool {
    text.split(|c: char| !c.is_alphanumeric() && c != '_')
        .any(looks_secret)
}

/// Whether a variable has a secret's name, or a member in its printed value has.
pub fn is_named_as_secret(variable: &str, shown: &str) -> bool {
    // Python writes a dictionary's keys as `'name': `, and all else has `name=` or `name =>`.
    let has_names = shown.contains('=') || shown.contains("': ");
    names_secret(variable) || (has_names && names_secret(shown))
}
