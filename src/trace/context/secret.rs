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
