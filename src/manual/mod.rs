//! The manual: a tutorial, guides by task, and reference pages.
//!
//! | To | Read |
//! |---|---|
//! | Start | [`tutorial`], [`glossary`] |
//! | Protect routes | [`layer_order`], [`keys`], [`stores`], [`drivers`] |
//! | Survive a crash | [`outcomes`], [`steps`], [`waiting`], [`undoing`], [`many_items`], [`transactions`], [`testing`] |
//! | Fit a protocol | [`grpc`], [`streams`], [`webhooks_and_queues`], [`recipes`], [`dialects`], [`client`] |
//! | Go live | [`security`], [`rollout`], [`runbook`] |
//! | Look something up | [`configuration`], [`errors`], [`decisions`], [`guarantees`] |
//!
//! # For maintainers
//!
//! The package's `docs` directory also has the stored formats (`formats.md`), the design
//! (`architecture.md`), a server to try things on (`sandbox.md`), and the measurements with their
//! methods (`performance.md`, `evidence.md`). `CHANGELOG.md` has the steps of each upgrade.

/// Makes a module of each page in `docs`. Every page is rendered, and its snippets are compiled as
/// doctests if the features that they need are on.
///
/// Markdown takes the first definition of a link, so those in `links.md` override a page's own.
/// A failing snippet is reported in that file, under the name of its page's module.
macro_rules! pages {
    ($($module:ident: $file:literal $(needs $($feature:literal),+)?;)*) => {$(
        #[doc = include_str!("links.md")]
        #[cfg_attr(
            any(not(doctest), all($($(feature = $feature),+)?)),
            doc = include_str!(concat!("../../docs/", $file))
        )]
        pub mod $module {}
    )*};
}

pages! {
    client: "client.md" needs "reqwest-0-13";
    configuration: "configuration.md";
    decisions: "decisions.md";
    dialects: "dialects.md" needs "utoipa-6";
    errors: "errors.md";
    glossary: "glossary.md";
    grpc: "grpc.md" needs "grpc";
    guarantees: "guarantees.md";
    keys: "keys.md";
    layer_order: "layer-order.md";
    many_items: "many-items.md" needs "axum";
    outcomes: "outcomes.md";
    recipes: "recipes.md";
    rollout: "rollout.md";
    runbook: "runbook.md";
    security: "security.md" needs "sealing";
    steps: "steps.md" needs "axum";
    stores: "stores.md" needs "postgres", "redis", "sqlite";
    streams: "streams.md" needs "axum";
    testing: "testing.md" needs "axum", "testing";
    transactions: "transactions.md" needs "axum", "postgres";
    tutorial: "tutorial.md" needs "axum", "sealing", "sqlite", "testing";
    undoing: "undoing.md" needs "axum";
    waiting: "waiting.md" needs "axum";
    webhooks_and_queues: "webhooks-and-queues.md";
}

// The `e2e` package compiles this page's snippets, which need SeaORM's derives.
#[cfg(not(doctest))]
#[doc = include_str!("links.md")]
#[doc = include_str!("../../docs/drivers.md")]
pub mod drivers {}

/// Pages that are not rendered here, but whose snippets are compiled.
#[cfg(doctest)]
mod unrendered {
    #[cfg(feature = "axum")]
    #[doc = include_str!("../../README.md")]
    mod readme {}
    #[doc = include_str!("../../docs/architecture.md")]
    mod architecture {}
    #[doc = include_str!("../../docs/evidence.md")]
    mod evidence {}
    #[doc = include_str!("../../docs/formats.md")]
    mod formats {}
    #[doc = include_str!("../../docs/performance.md")]
    mod performance {}
    #[doc = include_str!("../../docs/sandbox.md")]
    mod sandbox {}
}
