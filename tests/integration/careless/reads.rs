//! Steps that only read, and checks that a deploy adds.

use super::*;

#[tokio::test]
async fn a_refusal_after_a_read_stands_and_leaves_no_record() {
    let (app, _, layer) = resumable(async |_, steps, _| {
        let customer = steps.read("customer", async || Outcome::Ok(None::<u8>)).await?;
        customer.map(drop).ok_or(StatusCode::NOT_FOUND)
    });
    assert_eq!(gists(&app.router).await, ["404 ran", "404 ran"]);
    assert_eq!(state(&layer).await, None);
}

#[tokio::test]
async fn a_read_is_pinned_once_an_effect_depends_on_it() {
    let (app, _, layer) = resumable(async |run, steps, world| {
        let price = steps.read("price", async || Outcome::Ok(run)).await?;
        flaky(&steps, &world, "charge", run, 502).await.map(|()| price.to_string())
    });
    app.send(keyed("k")).await;
    assert_eq!(
        record(&layer).await.unwrap().stopped_because(),
        Some(r#"its step "charge" failed"#)
    );
    assert_eq!(app.send(keyed("k")).await.body, "1");
}

#[tokio::test]
async fn an_operation_that_has_passed_a_new_check_stays_on_the_old_path() {
    let (app, world, _) = resumable(async |run, steps, world| {
        let is_deployed = run > 1;
        if is_deployed
            && !steps.has_passed("screen")
            && !steps.read("screen", async || Outcome::Ok(false)).await?
        {
            return Err(StatusCode::PAYMENT_REQUIRED);
        }
        step(&steps, &world, "ship").await?;
        flaky(&steps, &world, "receipt", run, 502).await
    });
    assert_eq!(gists(&app.router).await, ["502 ran", "200 ran"]);
    assert_eq!(app.gist(keyed("new")).await, "402 ran");
    assert_eq!(world.effects(), "ship receipt");
}

#[tokio::test]
async fn an_inserted_check_cannot_refuse_what_has_been_shipped() {
    let (app, _, layer) = resumable(async |run, steps, world| {
        if run > 1 && !steps.inserted("screen").read("screen", async || Outcome::Ok(false)).await? {
            return Err(StatusCode::PAYMENT_REQUIRED);
        }
        step(&steps, &world, "ship").await?;
        flaky(&steps, &world, "receipt", run, 502).await
    });
    assert_eq!(gists(&app.router).await, ["502 ran", "500 INTERRUPTED"]);
    assert!(
        record(&layer).await.unwrap().stopped_because().unwrap().contains("without reaching it")
    );
}
