//! Exit statuses that more than one part of the program gives or recognises.

/// stepdiff itself failed while it ran a command. `env` and `timeout` use the same number, which commands seldom do.
pub const OUR_FAILURE: u8 = 125;
