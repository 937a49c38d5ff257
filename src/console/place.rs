//! Where in the console a request is.
//!
//! Every page has the same path, and every link is only a query. So the console need not know its prefix,
//! which a proxy may have changed.

use serde::{Deserialize, Serialize};

use super::{action::Action, rows::Pile};

/// With a key it is an operation. Otherwise it is a pile's list, a scope's list, or the overview.
#[derive(Clone, Default, Deserialize, Serialize)]
pub(super) struct Place {
    pub(super) scope: Option<String>,
    pub(super) key: Option<String>,
    /// Whose derived key an operation's page shows.
    pub(super) label: Option<String>,
    pub(super) cursor: Option<String>,

    pub(super) pile: Option<Pile>,
    pub(super) route: Option<String>,
    pub(super) step: Option<String>,
    pub(super) cause: Option<String>,

    /// The form of this action, for what the rest selects.
    pub(super) action: Option<Action>,
    /// The version at which the operator saw the operation.
    pub(super) version: Option<String>,

    /// What has just been done, and to how many.
    pub(super) done: Option<Action>,
    pub(super) count: Option<usize>,
}

impl Place {
    pub(super) fn of_operation(scope: &str, key: &str) -> Self {
        Self { scope: Some(scope.into()), key: Some(key.into()), ..Self::default() }
    }

    pub(super) fn of_pile(pile: Pile) -> Self {
        Self { pile: Some(pile), ..Self::default() }
    }

    /// The scope and key, if this is an operation.
    pub(super) fn operation(&self) -> Option<(&str, &str)> {
        let key = self.key.as_deref().filter(|key| !key.trim().is_empty())?;
        Some((self.scope.as_deref().unwrap_or_default(), key))
    }

    /// The same selection, with this action's form or with none.
    pub(super) fn with(&self, action: Option<Action>) -> Self {
        Self { action, version: None, done: None, count: None, ..self.clone() }
    }

    pub(super) fn link(&self) -> String {
        format!("?{}", serde_urlencoded::to_string(self).unwrap_or_default())
    }
}
