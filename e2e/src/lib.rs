//! Compiles the manual's page on drivers, whose snippets need SeaORM's derives.

#[cfg(all(doctest, feature = "servers"))]
#[doc = include_str!("../../docs/drivers.md")]
mod drivers {}
