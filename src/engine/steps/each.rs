//! Runs the same steps for each item of a list.

use std::{
    collections::VecDeque, convert::Infallible, fmt::Display, future::poll_fn, pin::pin, task::Poll,
};

use futures_util::{StreamExt, stream::FuturesUnordered};
use serde::{Serialize, de::DeserializeOwned};

use super::{
    Steps,
    run::{Start, halt, or_if_dropped, recall, start, visit},
};
use crate::{
    engine::Attempt,
    model::{
        journal::{Kind, Name},
        plan::{check_items, enter},
        rejections::Cause,
    },
    timing::unix_millis,
};

/// After this many errors no new item starts. A provider that is down would leave them all in doubt, and
/// every write carries the steps that have not finished.
const MAX_ERRORS: usize = 256;

pub(super) async fn run<Id, Item, T, E>(
    attempt: &Attempt,
    name: Name,
    items: Vec<(Id, Item)>,
    concurrency: usize,
    step: impl AsyncFnOnce(Steps, (Id, Item)) -> Result<T, E> + Clone,
) -> Result<Vec<T>, E>
where
    Id: Display + Serialize + DeserializeOwned,
    Item: Serialize + DeserializeOwned,
{
    let items = pin_list(attempt, &name, items).await;
    let mut results: Vec<_> = items.iter().map(|_| None).collect();
    let items = items.into_iter().enumerate().map(|(at, pair)| (at, name.of_item(&pair.0), pair));
    let (mut begun, mut fresh): (VecDeque<_>, VecDeque<_>) =
        items.partition(|(_, item, _)| has_begun(attempt, item));

    let (mut running, mut errors) = (FuturesUnordered::new(), 0);
    let all = poll_fn(move |cx| {
        loop {
            while let Poll::Ready(Some((at, result))) = running.poll_next_unpin(cx) {
                errors += usize::from(Result::is_err(&result));
                results[at] = Some(result);
            }
            let next = if begun.is_empty() {
                fresh.pop_front_if(|_| running.len() < concurrency && errors < MAX_ERRORS)
            } else {
                // An undo needs every item that has begun, so one that rests gives up its place.
                begun.pop_front_if(|_| {
                    running.len().saturating_sub(attempt.visits().resting) < concurrency
                })
            };
            match next {
                Some((at, item, pair)) => {
                    let steps = Steps::of_item(attempt.clone(), item.clone());
                    running.push(run_item(attempt, at, item, step.clone()(steps, pair)));
                }
                None if running.is_empty() => {
                    return Poll::Ready(results.drain(..).flatten().collect());
                }
                None => return Poll::Pending,
            }
        }
    });
    // Between two steps of an item, no step would tell that the handler has given up.
    let give_up = || {
        let mut visits = attempt.visits();
        if visits.halt.is_none() && !visits.is_undoing {
            visits.failures.push(name);
        }
    };
    or_if_dropped(all, give_up).await
}

/// Gives the list as the first attempt had it.
async fn pin_list<Id, Item>(
    attempt: &Attempt,
    name: &Name,
    items: Vec<(Id, Item)>,
) -> Vec<(Id, Item)>
where
    Id: Display + Serialize + DeserializeOwned,
    Item: Serialize + DeserializeOwned,
{
    let step = async move {
        let step = match start(attempt, name, Kind::List).await? {
            Start::Finished(json) => return recall(&json).map(Ok),
            Start::Run(step) => step,
            Start::LookUp(_) => return Err(Cause::KindChanged),
        };
        {
            let size = step.encode(&items).map_err(Cause::ValueRefused)?.len();
            let ids: Vec<_> = items.iter().map(|(id, _)| id.to_string()).collect();
            let (visits, hold) = (attempt.visits(), attempt.hold());
            let limits = hold.engine().settings().journal_limits;
            hold.inspect(|data| {
                let journal = data.journal.as_ref();
                journal.map_or(Ok(()), |it| check_items(it, &visits, limits, name, &ids, size))
            })?;
        }
        step.enter().await;
        step.finish(&items).map(Ok::<_, Infallible>)
    };
    let Ok(items) = visit(attempt, name, Kind::List, step).await;
    items
}

async fn run_item<T, E>(
    attempt: &Attempt,
    position: usize,
    item: String,
    run: impl Future<Output = Result<T, E>>,
) -> (usize, Result<T, E>) {
    let (mut run, mut has_waited) = (pin!(run), false);
    let result = poll_fn(|cx| {
        let polled = run.as_mut().poll(cx);
        has_waited |= polled.is_pending();
        polled
    })
    .await;
    let (hold, name) = (attempt.hold(), Name::new(&item, ""));
    if has_waited && !has_begun(attempt, &item) {
        // Whatever it has done, the next attempt would do again. So that is left in doubt.
        let (visits, kind) = (attempt.visits(), Kind::Once { has_look_up: false });
        hold.edit_and_save(|data| {
            enter(data.journal.get_or_insert_default(), &visits, &name, kind, unix_millis());
        });
        drop(visits);
        halt(attempt, &name, Cause::ItemWithoutSteps);
    } else if result.is_err() {
        attempt.visits().failures.push(name);
    } else {
        let visits = attempt.visits();
        let missed = hold
            .inspect(|data| Some(visits.missed_in(data.journal.as_ref()?, &item)?.name.clone()));
        drop(visits);
        missed.into_iter().for_each(|step| halt(attempt, &step, Cause::NotReached));
    }
    // No handler gets past a halt.
    if attempt.halted_by().is_some() {
        std::future::pending::<()>().await;
    }
    (position, result)
}

fn has_begun(attempt: &Attempt, item: &str) -> bool {
    attempt.hold().inspect(|data| data.journal.as_ref().is_some_and(|it| it.has_item(item)))
}
