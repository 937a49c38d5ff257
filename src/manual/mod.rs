//! The manual: a tutorial, guides by task, and reference pages.
//!
//! | To | Read |
//! |---|---|
//! | Start | [`tutorial`], [`glossary`] |
//! | Protect routes | [`layer_order`], [`keys`], [`stores`], [`drivers`] |
//! | Survive a crash | [`outcomes`], [`steps`], [`transactions`], [`testing`] |
//! | Fit a protocol | [`grpc`], [`streams`], [`webhooks_and_queues`], [`recipes`], [`dialects`], [`client`] |
//! | Go live | [`security`], [`rollout`], [`upgrading`], [`runbook`] |
//! | Look something up | [`configuration`], [`errors`], [`decisions`], [`guarantees`], [`performance`], [`sandbox`] |
//! | Work on the crate | [`formats`], [`architecture`] |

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
    architecture: "architecture.md";
    client: "client.md" needs "reqwest-0-13";
    configuration: "configuration.md";
    decisions: "decisions.md";
    dialects: "dialects.md" needs "utoipa-6";
    drivers: "drivers.md" needs "axum", "deadpool-postgres-0-15", "diesel-async-0-10", "_sea-orm-tests";
    errors: "errors.md";
    formats: "formats.md";
    glossary: "glossary.md";
    grpc: "grpc.md" needs "grpc";
    guarantees: "guarantees.md";
    keys: "keys.md";
    layer_order: "layer-order.md";
    outcomes: "outcomes.md";
    performance: "performance.md";
    recipes: "recipes.md";
    rollout: "rollout.md";
    runbook: "runbook.md";
    sandbox: "sandbox.md";
    security: "security.md" needs "sealing";
    steps: "steps.md";
    stores: "stores.md" needs "postgres", "redis", "sqlite";
    streams: "streams.md" needs "axum";
    testing: "testing.md";
    transactions: "transactions.md" needs "axum", "postgres";
    tutorial: "tutorial.md" needs "axum", "sealing", "sqlite", "testing";
    upgrading: "upgrading.md";
    webhooks_and_queues: "webhooks-and-queues.md";
}

#[cfg(doctest)]
#[doc = include_str!("../../README.md")]
mod readme {}
