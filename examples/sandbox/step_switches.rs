//! The `X-Sandbox` header of an order or a payment, which tells its steps how to misbehave.

use std::collections::HashMap;

use http::HeaderMap;

use crate::pauses::Pause;

/// A side of a step's effect.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub(crate) enum Side {
    Before,
    After,
}

#[derive(Clone, Copy)]
pub(crate) enum Action {
    Pause(Pause),
    Fail,
}

#[derive(Clone)]
pub(crate) struct StepSwitches(HashMap<(Side, &'static str), Action>);

impl StepSwitches {
    pub(crate) fn parse(headers: &HeaderMap, steps: &[&'static str]) -> Result<Self, String> {
        let lines = headers.get_all("x-sandbox").iter().map(|line| line.as_bytes());
        let text = String::from_utf8_lossy(&lines.collect::<Vec<_>>().join(&b',')).to_lowercase();
        let switches = text.split(',').map(str::trim).filter(|switch| !switch.is_empty());
        let invalid =
            |switch| format!("X-Sandbox: {switch:?} is not a valid switch for the steps {steps:?}");
        let parsed = switches.map(|switch| parse_one(switch, steps).ok_or_else(|| invalid(switch)));
        parsed.collect::<Result<_, _>>().map(Self)
    }

    pub(crate) fn at(&self, side: Side, step: &str) -> Option<Action> {
        self.0.get(&(side, step)).copied()
    }
}

fn parse_one(switch: &str, steps: &[&'static str]) -> Option<((Side, &'static str), Action)> {
    let (point, action) = switch.split_once('=')?;
    let (side, step) = point.split_once(':')?;
    let side = match side.trim() {
        "before" => Side::Before,
        "after" => Side::After,
        _ => return None,
    };
    let action = match action.trim() {
        "fail" => Action::Fail,
        pause => Action::Pause(Pause::parse(pause)?),
    };
    Some(((side, steps.iter().copied().find(|&known| known == step.trim())?), action))
}
