//! Images, imported and built.

mod built;
mod imported;
mod layouts;
