//! Records that only a key opens.

use http::StatusCode;
use tower_idempotency::{
    Resolution,
    job::Job,
    operator::{Filter, OperatorError, State},
    store::{Version, Write},
};

use super::*;

async fn plant(store: &impl Store, id: &RecordId, bytes: Bytes) {
    let write = Write::settled(bytes, Version::from_bits(fastrand::u64(..)), None);
    let _applied = match store.read(id).await.unwrap() {
        Some(entry) => store.replace(id, entry.version(), &write).await.unwrap(),
        None => store.insert(id, &write).await.unwrap(),
    };
}

on_every_store! {
    async fn the_first_key_seals_and_all_open(store) {
        let under = |keys: &[u8]| App::new(&layer(store.clone()).seal(ring(keys)));
        assert_eq!(App::new(&layer(store.clone())).gist(keyed("plain")).await, "201 ran");
        assert_eq!(under(&[1, 2]).gist(keyed("old")).await, "201 ran");
        assert_eq!(under(&[2, 1]).gist(keyed("new")).await, "201 ran");

        let refused = "503 STORE_UNAVAILABLE";
        for (app, old, new) in [
            (under(&[1, 2]), "201 replay", "201 replay"),
            (under(&[2, 1]), "201 replay", "201 replay"),
            (under(&[1]), "201 replay", refused),
            (under(&[2]), refused, "201 replay"),
            (App::new(&layer(store.clone())), refused, refused),
        ] {
            assert_eq!(app.gist(keyed("plain")).await, "201 replay");
            assert_eq!([app.gist(keyed("old")).await, app.gist(keyed("new")).await], [old, new]);
            assert_eq!(app.runs(), 0);
        }
    }

    async fn sealed_bytes_open_under_no_other_key_scope_or_namespace(store) {
        let layer = layer(store.clone()).seal(ring(&[1]));
        assert_eq!(App::new(&layer).gist(keyed("k")).await, "201 ran");
        for (namespace, scope, key) in [("", "acme", "other"), ("", "rival", "k"), ("staging", "acme", "k")] {
            plant(&store, &RecordId::new(namespace, scope, key).unwrap(), stored(&store, "k").await).await;
            let there = if namespace.is_empty() { layer.clone() } else { layer.clone().namespace(namespace) };
            let app = App::new(&there);
            assert_eq!(app.gist(keyed(key).with(TENANT, scope)).await, "503 STORE_UNAVAILABLE");
            assert_eq!(app.runs(), 0);
        }
    }

    async fn resealing_retires_a_key_and_changes_nothing_else(store) {
        let old = layer(store.clone()).seal(ring(&[1])).retention(secs(600));
        let live = crate::operators::populate(&old, "acme").await;
        App::new(&layer(store.clone()).retention(None)).send(keyed("plain")).await;
        let expiry = record(&old, "committed").await.expires_at().unwrap();

        let operator = layer(store.clone()).seal(ring(&[2, 1])).retention(secs(1)).engine().operator();
        let tally = operator.reseal().await.unwrap();
        assert_eq!((tally.changed, tally.kept), (4, 1));
        live.open();
        old.drain().await;
        let tally = operator.reseal().await.unwrap();
        assert_eq!((tally.changed, tally.kept), (1, 0));

        let new = layer(store.clone()).seal(ring(&[2]));
        let app = App::new(&new);
        assert_eq!(app.send(keyed("committed")).await.body, "a stored body");
        assert_eq!(app.gist(keyed("in_flight")).await, "201 replay");
        assert_eq!(app.gist(keyed("unconfirmed")).await, "500 RECONCILE_REQUIRED");
        assert_eq!(record(&new, "failed").await.state(), State::Failed);
        assert_eq!(record(&new, "plain").await.expires_at(), None);
        let later = record(&new, "committed").await.expires_at().unwrap();
        assert!(later > expiry - secs(1) && later < expiry + PATIENCE, "{later:?} for {expiry:?}");
        assert!(!holds(&stored(&store, "plain").await, "run"));
    }
}

#[tokio::test]
async fn a_record_that_is_changed_or_cut_anywhere_still_holds_its_key() {
    let layer = layer(MemoryStore::new()).seal(ring(&[1]));
    let app = App::new(&layer);
    app.send(keyed("k")).await;
    let sealed = stored(layer.store(), "k").await;
    for at in 0..sealed.len() {
        let flipped = |bits: u8| {
            let mut bytes = sealed.to_vec();
            bytes[at] ^= bits;
            Bytes::from(bytes)
        };
        for bytes in [flipped(0x01), flipped(0x80), sealed.slice(..at)] {
            plant(layer.store(), &id("k"), bytes).await;
            assert_eq!(app.gist(keyed("k")).await, "503 STORE_UNAVAILABLE", "at {at}");
        }
    }
    assert_eq!(app.runs(), 1);
}

#[tokio::test]
async fn operators_and_the_log_say_that_a_key_is_missing() {
    let (logs, store) = (Logs::capture(), MemoryStore::new());
    App::new(&layer(store.clone()).seal(ring(&[1]))).send(keyed("k")).await;
    let layer = layer(store).seal(ring(&[2]));
    App::new(&layer).send(keyed("k")).await;
    assert_eq!(logs.lines_with(&["ERROR", "a key that this replica does not have"]).len(), 1);
    let operator = layer.engine().operator();
    assert!(matches!(operator.record("acme", "k").await, Err(OperatorError::Unreadable(_))));
    assert_eq!(operator.records(Filter::new()).await.unwrap().unreadable().len(), 1);
    assert_eq!(operator.reseal().await.unwrap().unreadable, 1);
}

#[tokio::test(start_paused = true)]
async fn renewals_lost_replies_reconcilers_and_jobs_work_on_sealed_records() {
    let link = Faulty::new(MemoryStore::new());
    let layer = layer(link.clone()).seal(ring(&[1])).reconciler(
        "r",
        secs(0),
        for_everything(async |record: Record| {
            assert_eq!(record.note(), Some("note"));
            Ok(Resolution::NotApplied)
        }),
    );
    let app = App::with(&layer, async |run, request| {
        attempt_of(&request).save_note("note").await.unwrap();
        tokio::time::sleep(secs(100)).await;
        if run == 1 { StatusCode::BAD_GATEWAY } else { StatusCode::CREATED }
    });
    let first = tokio::spawn(app.send(keyed("k")));
    tokio::time::sleep(secs(1)).await;
    link.next(Call::Renew, Fault::LoseReply);
    assert_eq!(first.await.unwrap().gist(), "502 ran");
    assert!(link.has_struck());
    assert_eq!([app.gist(keyed("k")).await, app.gist(keyed("k")).await], ["201 ran", "201 replay"]);

    for delivery in ["secret", "again"] {
        let work = async move |_| Ok::<_, String>(delivery.to_owned());
        let done =
            layer.engine().run(Job::json("acme", "job", "1").name("pay"), work).await.unwrap();
        assert_eq!(done.value(), "secret");
    }
    assert!(!holds(&stored(&link, "job").await, "secret"));
}

#[tokio::test]
async fn a_layer_further_out_must_not_store_in_the_clear_what_the_inner_one_seals() {
    let plain = layer(MemoryStore::new());
    for inner in [plain.clone(), layer(MemoryStore::new())] {
        let app = App::new(&inner.seal(ring(&[1])));
        let answer = send(&app.router.clone().layer(plain.clone()), keyed("k")).await;
        assert_eq!((answer.gist().as_str(), app.runs()), ("500 MISCONFIGURED", 0));
    }
    let sealed = plain.seal(ring(&[1]));
    assert_eq!(send(&App::new(&sealed).router.layer(sealed), keyed("k")).await.gist(), "201 ran");
}

#[tokio::test]
async fn keys_are_read_as_people_write_them_and_never_shown() {
    let (key, other) = ("ab".repeat(32), "01".repeat(32));
    let layer = layer(MemoryStore::new());
    App::new(&layer.clone().seal(ring(&[0xab]))).send(keyed("k")).await;
    for text in [key.to_uppercase(), format!(" {key}\r\n"), format!("{other},\n{key}")] {
        let layer =
            layer.clone().seal(text.parse().unwrap()).keyed_fingerprints(text.parse().unwrap());
        assert_eq!(App::new(&layer).gist(keyed("k")).await, "201 replay");
        let shown = format!("{layer:?} {:?}", text.parse::<KeyRing>()).to_lowercase();
        assert!(!shown.contains("abab") && !shown.contains("171, 171"), "{shown}");
    }
    for (text, cause) in [
        (String::new(), "key 1 is 0 bytes long"),
        (format!(",{key}"), "key 1 is 0 bytes long"),
        (format!("{key},{}", &key[2..]), "key 2 is 31 bytes long"),
        (format!("{key}ab"), "key 1 is 33 bytes long"),
        (format!("{key}a"), "key 1 is not hex"),
        (format!("0x{key}"), "key 1 is not hex"),
    ] {
        let error = text.parse::<KeyRing>().unwrap_err();
        assert!(error.to_string().starts_with(cause), "{error}");
        assert!(!format!("{error} {error:?}").contains("abab"));
    }
    assert!(KeyRing::new([[0; 32]; 0]).unwrap_err().to_string().contains("at least one key"));
}
