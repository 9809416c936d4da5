//! Bytes as hexadecimal digits.

/// Two lower-case digits for each byte, as build-ids are written.
pub fn hex(bytes: &[u8]) -> String {
    bytes.iter().map(|byte| format!("{byte:02x}")).collect()
}
