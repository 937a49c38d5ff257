//! Handlers that end the transaction themselves, and then write outside it.

use http::StatusCode;

use super::{Shop, at_first, order};
use crate::support::keyed;

#[tokio::test]
async fn however_such_a_handler_ends_its_key_is_unknown() {
    // What it sends before and after its write, and its status; 0 is a panic.
    for (before, after, status) in [
        ("ROLLBACK", "", 201),
        ("ROLLBACK", "", 402),
        ("ROLLBACK", "", 422),
        ("ROLLBACK", "", 500),
        ("ROLLBACK", "", 0),
        ("ROLLBACK", "BEGIN", 500),
        ("ROLLBACK", "BEGIN; SELECT 1 / 0", 201),
        ("COMMIT", "", 500),
    ] {
        let shop = Shop::open().await;
        let app = at_first(&shop.layer(), move |attempt| async move {
            let run = async |sql| {
                _ = sqlx::raw_sql(sql).execute(&mut *attempt.transaction().unwrap()).await;
            };
            run(before).await;
            order(&attempt).await;
            run(after).await;
            StatusCode::from_u16(status).unwrap()
        });
        let gists = [app.gist(keyed("k")).await, app.gist(keyed("k")).await];
        assert_eq!(gists, ["500 RECONCILE_REQUIRED"; 2], "{before}, {after}, {status}");
        assert_eq!(app.runs(), 1);
    }
}
