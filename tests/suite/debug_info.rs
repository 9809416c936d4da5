//! Tests of debug_info.
