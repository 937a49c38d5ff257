//! What every conflict says about the difference.

use super::*;

#[tokio::test]
async fn a_conflict_says_whether_the_endpoint_or_the_content_differs() {
    let app = App::new(&layer(MemoryStore::new()));
    app.send(keyed("k")).await;
    for (request, expected) in [
        (keyed("k").at("/v1/refunds"), "endpoint"),
        (keyed("k").by("PUT"), "endpoint"),
        (keyed("k").at("/v1/refunds").carrying("{}"), "endpoint"),
        (keyed("k").carrying(r#"{"amount":101,"currency":"eur"}"#), "content"),
        (keyed("k").at("/v1/charges?capture=false"), "content"),
    ] {
        let details = details(&app.send(request).await);
        assert_eq!(details["differs_in"], json!([expected]));
        assert_eq!(details["fingerprint_covers"], json!([""]));
        assert!(details["fingerprint_note"].as_str().unwrap().contains("the whole body"));
    }
}
