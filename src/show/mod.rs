//! One trace or log for the eye: colour, sort, filter and export.
