//! Runs the same steps for each item of a list.

use std::{
    collections::VecDeque,
    convert::Infallible,
    future::{pending, poll_fn},
    task::Poll,
};

use bytes::Bytes;
use futures_util::{StreamExt, stream::FuturesUnordered};
use serde::{
    Serialize,
    de::{DeserializeOwned, IgnoredAny},
};
use serde_json::value::RawValue;
use tokio::task::coop::consume_budget;

use super::{
    Steps,
    run::{Start, decode, halt, or_if_dropped, recall, start, visit},
};
use crate::{
    engine::Attempt,
    model::{
        journal::{Kind, Name, Step},
        plan::{check_items, enter},
        rejections::Cause,
    },
    timing::unix_millis,
};

/// Once this many items have failed, no new one starts. A provider that is down would leave them all in
/// doubt, and every write carries the steps that have not finished.
const MAX_FAILED_ITEMS: usize = 256;

pub(super) async fn run<Item: Serialize + DeserializeOwned, T, E>(
    attempt: &Attempt,
    name: Name,
    items: Vec<Item>,
    concurrency: usize,
    step: impl AsyncFnOnce(Steps, Item) -> Result<T, E> + Clone,
) -> Result<Vec<T>, E> {
    let (ids, items) = pin_list(attempt, &name, items).await;
    let mut results: Vec<_> = items.iter().map(|_| None).collect();
    let items = ids.iter().map(|id| name.of_item(id)).zip(items).enumerate();
    let (mut begun, mut fresh): (VecDeque<_>, VecDeque<_>) =
        items.partition(|(_, (item, _))| has_begun(attempt, item));

    let (mut running, mut failed) = (FuturesUnordered::new(), 0);
    let all = poll_fn(|cx| {
        loop {
            while let Poll::Ready(Some((at, has_failed, result))) = running.poll_next_unpin(cx) {
                failed += usize::from(has_failed);
                results[at] = Some(result);
            }
            let next = if begun.is_empty() {
                fresh.pop_front_if(|_| running.len() < concurrency && failed < MAX_FAILED_ITEMS)
            } else {
                // An undo needs every item that has begun, so one that rests gives up its place.
                let resting = attempt.visits().resting;
                begun.pop_front_if(|_| running.len().saturating_sub(resting) < concurrency)
            };
            match next {
                Some((at, (item, value))) => {
                    running.push(run_item(attempt, at, item, value, step.clone()));
                }
                None if running.is_empty() => return Poll::Ready(()),
                None => return Poll::Pending,
            }
        }
    });
    // Between two steps of an item, no step would tell that the handler has given up.
    let give_up = || {
        let mut visits = attempt.visits();
        if visits.halt.is_none() && !visits.is_undoing {
            visits.failures.push(name.clone());
        }
    };
    or_if_dropped(all, give_up).await;

    // The items have swallowed their steps' errors, and the values would pass for those of the whole list.
    if !fresh.is_empty() && results.iter().flatten().all(Result::is_ok) {
        let first = attempt.visits().failed().unwrap_or_default().to_owned();
        halt(attempt, &name, Cause::AfterFailure(first));
        return pending().await;
    }
    if failed == 0 {
        attempt.visits().whole_lists.insert(name.to_string());
    }
    results.into_iter().flatten().collect()
}

/// Gives the ids and the items as the first attempt had them.
async fn pin_list<Item: Serialize + DeserializeOwned>(
    attempt: &Attempt,
    name: &Name,
    items: Vec<Item>,
) -> (Vec<String>, Vec<Item>) {
    let step = async move {
        let step = match start(attempt, name, Kind::List).await? {
            Start::Finished(json) => return Ok(Ok((ids_in(&json)?, recall(&json)?))),
            Start::Run(step) => step,
            Start::LookUp(_) => return Err(Cause::KindChanged),
        };
        let json = step.encode(&items).map_err(Cause::ValueRefused)?;
        let (ids, items) = (ids_in(&json)?, decode(&json).map_err(Cause::ValueRefused)?);
        check(attempt, name, &ids, &json)?;
        step.enter().await;
        attempt.hold().edit(|data| data.finish_step(name, Some(json), unix_millis()));
        Ok(Ok::<_, Infallible>((ids, items)))
    };
    let Ok(pinned) = visit(attempt, name, Kind::List, step).await;
    pinned
}

/// An id is named by its stored JSON, without a string's quotes, so that no deploy can change its key.
fn ids_in(list: &[u8]) -> Result<Vec<String>, Cause> {
    let pairs: Vec<(Box<RawValue>, IgnoredAny)> = recall(list)?;
    let text = |json: &str| serde_json::from_str(json).unwrap_or_else(|_| json.to_owned());
    Ok(pairs.iter().map(|(id, _)| text(id.get())).collect())
}

fn check(attempt: &Attempt, name: &Name, ids: &[String], list: &Bytes) -> Result<(), Cause> {
    let (visits, hold) = (attempt.visits(), attempt.hold());
    let limits = hold.engine().settings().journal_limits;
    hold.inspect(|data| {
        let journal = data.journal.as_ref();
        journal.map_or(Ok(()), |it| check_items(it, &visits, limits, name, ids, list.len()))
    })
}

/// Gives the item's `position`, whether it or one of its steps has failed, and its result.
async fn run_item<Item, T, E>(
    attempt: &Attempt,
    position: usize,
    item: String,
    value: Item,
    step: impl AsyncFnOnce(Steps, Item) -> Result<T, E>,
) -> (usize, bool, Result<T, E>) {
    // Items that have finished wait for nothing, and a long list of them must not keep the lease from renewal.
    consume_budget().await;
    let (hold, name) = (attempt.hold(), Name::new(&item, ""));
    if hold.inspect(|data| data.step(&name).is_some_and(Step::may_have_effect)) {
        halt(attempt, &name, Cause::ItemWithoutSteps);
        return pending().await;
    }
    let (mut run, mut has_waited) =
        (Box::pin(step(Steps::of_item(attempt.clone(), item.clone()), value)), false);
    let watched = poll_fn(|cx| {
        let polled = run.as_mut().poll(cx);
        has_waited |= polled.is_pending();
        polled
    });
    // Whatever has stopped another item for taking no step is likely to hold for this one.
    let when_dropped = || {
        if attempt.halted_by().is_some_and(|halt| halt.cause == Cause::ItemWithoutSteps) {
            doubt_if_stepless(attempt, &name);
        }
    };
    let result = or_if_dropped(watched, when_dropped).await;

    if has_waited && doubt_if_stepless(attempt, &name) {
        halt(attempt, &name, Cause::ItemWithoutSteps);
    } else if result.is_err() {
        attempt.visits().failures.push(name);
    } else if let Some(step) = missed_in(attempt, &item) {
        halt(attempt, &step, Cause::NotReached);
    }
    // No handler gets past a halt.
    if attempt.halted_by().is_some() {
        pending::<()>().await;
    }
    let has_failed = attempt.visits().failures.iter().any(|it| it.item().starts_with(&item));
    (position, has_failed, result)
}

/// Whatever an item has done without a step, the next attempt would do again. So the item itself is then
/// recorded as a step in doubt, under `name`. Gives whether it was.
fn doubt_if_stepless(attempt: &Attempt, name: &Name) -> bool {
    let is_stepless = !has_begun(attempt, name.item());
    if is_stepless {
        let (visits, kind) = (attempt.visits(), Kind::Once { has_look_up: false });
        attempt.hold().edit_and_save(|data| {
            enter(data.journal.get_or_insert_default(), &visits, name, kind, unix_millis());
        });
    }
    is_stepless
}

fn missed_in(attempt: &Attempt, item: &str) -> Option<String> {
    let visits = attempt.visits();
    attempt
        .hold()
        .inspect(|data| Some(visits.missed_in(data.journal.as_ref()?, item)?.name.clone()))
}

fn has_begun(attempt: &Attempt, item: &str) -> bool {
    attempt.hold().inspect(|data| data.journal.as_ref().is_some_and(|it| it.has_item(item)))
}
