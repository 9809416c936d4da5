//! The result of a comparison, and its forms: JSON, text, and the page of `html/`.

pub mod html;
pub mod model;
pub mod secrets;
pub mod text;
