//! Tests of uprobe.
