//! A deploy changes the steps of an operation that is half done.

use super::*;

type Declare = fn(&Steps) -> &Steps;

/// Runs the steps `a` and `b` and fails, and then retries with the steps `after` the deploy.
async fn deploy(after: &'static [&'static str], declare: Declare) -> (Answer, Calls) {
    let (layer, calls) = (resumable(), Calls::default());
    let version = |names: &'static [&'static str], declare: Declare, fails| {
        app(&layer, &calls, move |_, steps, calls| async move {
            declare(&steps);
            for name in names {
                once(&steps, &calls, name).await?;
            }
            fail_if(fails)
        })
    };
    version(&["a", "b"], |steps| steps, true).send(keyed("k")).await;
    (version(after, declare, false).send(keyed("k")).await, calls)
}

#[tokio::test(start_paused = true)]
async fn an_undeclared_change_stops_before_any_new_step_and_names_the_one_it_missed() {
    for (after, new, missed) in
        [(&["a", "b2", "c"][..], "b2", "b"), (&["b", "c"], "c", "a"), (&["a", "x", "b"], "x", "b")]
    {
        let (answer, calls) = deploy(after, |steps| steps).await;
        assert_names(&answer, "500 INTERRUPTED", new, &format!("ran the step {missed:?}"));
        assert_eq!(calls.names(), "a b");
    }
}

#[tokio::test]
async fn a_declared_change_or_an_appended_step_goes_on_and_repeats_nothing() {
    let changes: [(&[&str], Declare, &str); 4] = [
        (&["a", "b2", "c"], |steps| steps.renamed("b", "b2"), "a b c"),
        (&["b", "c"], |steps| steps.dropped("a"), "a b c"),
        (&["a", "x", "b"], |steps| steps.inserted("x"), "a b x"),
        (&["a", "b", "c"], |steps| steps, "a b c"),
    ];
    for (after, declare, expected) in changes {
        let (answer, calls) = deploy(after, declare).await;
        assert_eq!((answer.gist().as_str(), calls.names().as_str()), ("200 ran", expected));
    }
}

#[tokio::test(start_paused = true)]
async fn a_step_that_was_dropped_while_it_waited_lets_no_other_start() {
    let (layer, calls) = (resumable(), Calls::default());
    let app = app(&layer, &calls, async |run, steps, calls| {
        match run {
            1 => {}
            2 => assert!(tokio::time::timeout(millis(1), once(&steps, &calls, "x")).await.is_err()),
            _ => _ = once(steps.inserted("x"), &calls, "x").await?,
        }
        once(&steps, &calls, "a").await?;
        fail_if(run == 1)?;
        once(&steps, &calls, "b").await?;
        fail_if(run == 2)
    });
    app.send(keyed("k")).await;
    assert_names(&app.send(keyed("k")).await, "500 INTERRUPTED", "b", "failed or been dropped");
    assert_eq!(calls.names(), "a");
    assert_eq!((app.gist(keyed("k")).await.as_str(), calls.names().as_str()), ("200 ran", "a x b"));
}
