//! A record is still found under the key that its request used to have.

use tower_idempotency::{KeySource, MemoryStore};

use crate::support::*;

#[tokio::test]
async fn a_record_under_joined_header_lines_still_replays() {
    let app = App::new(&layer(MemoryStore::new()));
    // In quotes, this is the key that version 0.1.0 read from the bare spelling.
    assert_eq!(app.gist(keyed(r#""k, k""#)).await, "201 ran");
    assert_eq!(app.gist(keyed("k, k")).await, "201 replay");
}

#[tokio::test]
async fn a_record_from_before_the_normalizer_still_replays() {
    for sent in ["K", "K, K"] {
        let before = layer(MemoryStore::new());
        assert_eq!(App::new(&before).gist(keyed(sent)).await, "201 ran");
        let after = before.key_source(KeySource::default().normalize(str::to_ascii_lowercase));
        assert_eq!(App::new(&after).gist(keyed(sent)).await, "201 replay", "{sent}");
    }
}
