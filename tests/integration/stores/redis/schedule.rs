//! Due times and groups: their cost, and their repair after a writer that keeps neither.

use std::{collections::BTreeSet, num::NonZeroUsize, time::Duration};

use redis::aio::ConnectionManager;
use sha2::{Digest, Sha256};
use tokio::time::{Instant, sleep};
use tower_idempotency::{
    RedisStore, Store,
    store::{Group, Query, RecordId, Version, Write},
};

use super::{call, connections::info, names, open};
use crate::{
    servers::{RedisCluster, RedisServer, redis_call, redis_connection, redis_url},
    stores::support::*,
    support::secs,
};

const PARKED: Group = Group::new(3).unwrap();

fn parked(due_in: Option<Duration>) -> Write {
    Write::scheduled("parked".into(), claim().version(), PARKED, due_in)
}

pub(super) fn query(limit: usize) -> Query {
    Query::new("", None, NonZeroUsize::new(limit).unwrap()).unwrap()
}

/// The keys that are due, in the order of their pages.
pub(super) async fn due(store: &RedisStore, limit: usize) -> Vec<String> {
    let (mut query, mut keys) = (query(limit), Vec::new());
    loop {
        let page = store.due(&query).await.unwrap().unwrap();
        keys.extend(page.ids().iter().map(|id| id.key().to_owned()));
        let Some(next) = page.next() else { return keys };
        query = query.with_cursor(Some(next.to_vec()));
    }
}

/// How many entries the default group and [`PARKED`] have.
async fn counts(store: &RedisStore) -> [u64; 2] {
    let count = async |group| store.count(&query(usize::MAX).with_group(group)).await.unwrap();
    [count(Group::default()).await.unwrap(), count(PARKED).await.unwrap()]
}

/// Writes in the layout of 0.1.1, and gives the version.
async fn write_unscheduled(raw: &ConnectionManager, id: &RecordId, is_unsettled: bool) -> Version {
    let bucket = format!("idempotency:{{{:02x}}}:", Sha256::digest(id.as_str())[0]);
    let version = claim().version();
    let times = [1_700_000_000_000_000_u64, 0].map(u64::to_be_bytes);
    let bits = version.to_bits().to_be_bytes();
    let value =
        [&b"idm1"[..], &bits, &[is_unsettled.into()], times.as_flattened(), b"old"].concat();
    let index = if is_unsettled { "unsettled" } else { "settled" };
    let mut write = redis::pipe();
    write.atomic().zrem(format!("{bucket}unsettled"), id.as_str());
    write.zadd(format!("{bucket}{index}"), id.as_str(), 0);
    write.set(format!("{bucket}r:{}", id.as_str()), value);
    write.exec_async(&mut raw.clone()).await.unwrap();
    version
}

#[tokio::test]
async fn entries_without_a_due_time_are_migrated_by_all_processes_at_once() {
    let url = redis_url().await;
    let ((first, raw), (second, _)) = (open(&url).await, open(&url).await);
    let mut versions = Vec::new();
    for key in 0..40 {
        versions.push(write_unscheduled(&raw, &id(key), key < 30).await);
    }
    let is_migrated =
        async |store| due(store, 7).await.len() == 30 && counts(store).await == [30, 0];
    tokio::join!(
        eventually("the first saw them", async || is_migrated(&first).await),
        eventually("the second saw them", async || is_migrated(&second).await),
    );
    let entry = first.read(&id(0)).await.unwrap().unwrap();
    assert_eq!((&entry.bytes()[..], entry.version()), (&b"old"[..], versions[0]));
    assert!(entry.is_unsettled());
    for (key, version) in versions.into_iter().enumerate() {
        let _ = second.remove(&id(key), version).await.unwrap();
    }
    assert_eq!(names(&raw).await, [""; 0]);
}

#[tokio::test]
async fn what_an_older_process_writes_meanwhile_is_repaired() {
    let (store, raw) = open(&redis_url().await).await;
    insert(&store, &id("taken over"), parked(None)).await;
    insert(&store, &id("settled"), parked(Some(Duration::ZERO))).await;
    insert(&store, &id("untouched"), parked(Some(secs(3600)))).await;
    assert_eq!((due(&store, 10).await, counts(&store).await), (vec!["settled".into()], [0, 3]));

    write_unscheduled(&raw, &id("taken over"), true).await;
    write_unscheduled(&raw, &id("settled"), false).await;
    write_unscheduled(&raw, &id("new"), true).await;
    eventually("the indexes were repaired", async || {
        let due = BTreeSet::from_iter(due(&store, 10).await);
        due.iter().eq(["new", "taken over"]) && counts(&store).await == [2, 1]
    })
    .await;
}

#[tokio::test]
async fn a_lost_index_of_due_times_is_rebuilt() {
    let (store, raw) = open(&redis_url().await).await;
    insert(&store, &id("planted"), parked(Some(secs(3600)))).await;
    assert_eq!(call::<u64>(&raw, ("DEL", "idempotency:{e1}:due:")).await, 1);
    eventually("it was due", async || due(&store, 10).await == ["planted"]).await;
    assert_eq!(counts(&store).await, [0, 1]);
}

#[tokio::test]
async fn an_older_process_finds_a_scheduled_entry_and_nothing_else() {
    let (store, raw) = open(&redis_url().await).await;
    let id = id("planted");
    insert(&store, &id, parked(None)).await;
    let listing = ("ZRANGEBYLEX", "idempotency:{e1}:unsettled", "(\x1f", "(\x20");
    assert_eq!(call::<Vec<String>>(&raw, listing).await, [id.as_str()]);
    let value: Vec<u8> = call(&raw, ("GET", format!("idempotency:{{e1}}:r:{}", id.as_str()))).await;
    assert_eq!((value[12], &value[21..]), (b'3', &b"\0\0\0\0\0\0\0\0parked"[..]));
}

#[tokio::test]
async fn an_attached_entry_shares_its_records_bucket() {
    let (store, raw) = open(&redis_url().await).await;
    insert(&store, &id("planted").attached("part").unwrap(), done(None)).await;
    let expected = ["idempotency:{e1}:r:\x1facme\x1fplanted\x1epart", "idempotency:{e1}:settled"];
    assert_eq!(names(&raw).await, expected);
}

#[tokio::test]
async fn paging_ends_while_entries_keep_falling_due() {
    let (store, _) = open(&redis_url().await).await;
    let mut version = insert(&store, &id("k"), claim()).await;
    let (mut query, mut listed) = (query(1), 0);
    while let Some(next) = store.due(&query).await.unwrap().unwrap().next() {
        listed += 1;
        assert_eq!(listed, 1);
        let again = claim();
        replace(&store, &id("k"), version, again.clone()).await;
        (version, query) = (again.version(), query.with_cursor(Some(next.to_vec())));
    }
    assert_eq!(listed, 1);
}

/// How often the servers have run commands whose names start so, inside scripts too.
async fn calls(urls: &[String], name: &str) -> u64 {
    let mut total = 0;
    for url in urls {
        let stats: String = redis_call(url, ("INFO", "commandstats")).await;
        let lines = stats.lines().filter(|line| line.starts_with(&format!("cmdstat_{name}")));
        let calls =
            lines.map(|line| line.split(['=', ',']).nth(1).unwrap().parse::<u64>().unwrap());
        total += calls.sum::<u64>();
    }
    total
}

#[tokio::test]
async fn a_pass_over_an_empty_server_is_one_command() {
    let server = RedisServer::start(&[]);
    let (store, urls) = (RedisStore::connect(server.url()).await.unwrap(), [server.url()]);
    for _ in 0..20 {
        assert_eq!(due(&store, 100).await, [""; 0]);
    }
    assert_eq!((calls(&urls, "eval").await, calls(&urls, "z").await), (0, 0));
    assert!(calls(&urls, "exists").await < 40);
}

/// Has the servers write `count` unsettled records, rounded up to fill each bucket alike. With a due
/// time they are parked, and without one they are in the layout of 0.1.1.
async fn plant(urls: &[String], name: &str, count: usize, due_at: Option<u64>) -> usize {
    const PLANT: &str = r"local bucket, due = KEYS[1], ARGV[3]
for n = 1, ARGV[2] do
  local id = '\31acme\31' .. ARGV[1] .. string.format('-%030d', n)
  local times = struct.pack('>I8I8', 1.7e15, 0)
  redis.call('SET', bucket .. 'r:' .. id, 'idm112345678' .. (due and '3' or '\1') .. times .. 'x')
  redis.call('ZADD', bucket .. 'unsettled', 0, id)
  if due then
    redis.call('ZADD', bucket .. 'unsettled', 0, '\2553' .. id)
    redis.call('ZADD', bucket .. 'due:', due, id)
  end
end";
    let (each, mut planted) = (count.div_ceil(256), 0);
    for url in urls {
        let mut raw = redis_connection(url).await;
        for bucket in 0..256 {
            let mut eval = redis::cmd("EVAL");
            eval.arg((PLANT, 1, format!("idempotency:{{{bucket:02x}}}:")));
            match eval.arg((format!("{name}{bucket:02x}"), each, due_at)).exec_async(&mut raw).await
            {
                Ok(()) => planted += each,
                Err(error) => assert_eq!(error.code(), Some("MOVED"), "{error}"),
            }
        }
    }
    planted
}

async fn bytes_sent(urls: &[String]) -> u64 {
    let mut total = 0;
    for url in urls {
        total += info(url, "stats", "total_net_output_bytes").await;
    }
    total
}

/// Passes cost what is due, on one server and on a cluster.
async fn passes_cost_what_is_due(parked: usize, burst: usize, passes: u64) {
    let quiet =
        ["--appendonly", "yes", "--appendfsync", "no", "--auto-aof-rewrite-percentage", "0"];
    let (server, cluster) = (RedisServer::start(&quiet), RedisCluster::start(&quiet).await);
    for urls in [vec![server.url()], cluster.urls()] {
        let parked = plant(&urls, "parked", parked, Some(1 << 52)).await;
        let store = match &urls[..] {
            [url] => RedisStore::connect(&**url).await.unwrap(),
            _ => RedisStore::connect_cluster(urls.clone()).await.unwrap(),
        };
        assert_eq!(counts(&store).await, [0, parked as u64]);

        let (scripts, bytes) = (calls(&urls, "eval").await, bytes_sent(&urls).await);
        for _ in 0..passes {
            assert_eq!(due(&store, 500).await, [""; 0]);
            sleep(secs(1)).await;
        }
        let bytes = (bytes_sent(&urls).await - bytes) / passes;
        let scripts = (calls(&urls, "eval").await - scripts) / passes;
        println!(
            "{} primaries, {parked} parked: {bytes} bytes and {scripts} scripts a pass",
            urls.len()
        );
        assert!(bytes < 25_000);

        let burst = plant(&urls, "burst", burst, Some(1)).await;
        let (scripts, bytes) = (calls(&urls, "eval").await, bytes_sent(&urls).await);
        let keys = due(&store, 500).await;
        let bytes = (bytes_sent(&urls).await - bytes) / burst as u64;
        let scripts = calls(&urls, "eval").await - scripts;
        println!("{burst} due: {bytes} bytes each, and {scripts} scripts in all");
        assert_eq!((keys.len(), BTreeSet::from_iter(&keys).len()), (burst, burst));
        assert!(bytes < 300 && scripts < 1000);
    }
}

#[tokio::test]
async fn passes_cost_what_is_due_among_thousands() {
    passes_cost_what_is_due(10_000, 2000, 2).await;
}

#[tokio::test]
#[ignore = "takes minutes and 2 GB"]
async fn passes_cost_what_is_due_among_a_million() {
    passes_cost_what_is_due(1_000_000, 20_000, 20).await;
}

/// Each bucket takes several scripts, and new keys are served meanwhile.
#[tokio::test]
#[ignore = "takes a minute"]
async fn a_large_keyspace_is_migrated_while_it_is_used() {
    let server = RedisServer::start(&["--appendfsync", "no"]);
    let planted = plant(&[server.url()], "old", 200_000, None).await as u64;
    let connect = async || RedisStore::connect(server.url()).await.unwrap();
    let stores = [connect().await, connect().await];
    let (start, mut slowest) = (Instant::now(), Duration::ZERO);
    while counts(&stores[0]).await != [planted, 0] || counts(&stores[1]).await != [planted, 0] {
        let sent = Instant::now();
        claim_and_settle(&stores[0], &id(fastrand::u64(..))).await;
        slowest = slowest.max(sent.elapsed());
        assert!(start.elapsed() < secs(600));
        sleep(Duration::from_millis(200)).await;
    }
    println!("{planted} were migrated in {:?}; the slowest key took {slowest:?}", start.elapsed());
    assert_eq!(due(&stores[1], 500).await.len() as u64, planted);
}
