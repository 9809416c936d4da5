//! The ways of serving a site.

pub mod rewrite;
pub mod uprobe;
