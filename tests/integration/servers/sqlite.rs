//! SQLite files.

use std::{
    path::PathBuf,
    sync::{
        LazyLock,
        atomic::{AtomicU32, Ordering},
    },
};

use tower_idempotency::SqliteStore;

use super::supervisor::Supervisor;

/// An empty store in a file of its own.
pub(crate) async fn sqlite_store() -> SqliteStore {
    SqliteStore::open(sqlite_path()).await.unwrap()
}

/// [`sqlite_path`] as `sqlite://PATH`.
pub(crate) async fn sqlite_url() -> String {
    format!("sqlite://{}", sqlite_path().display())
}

/// A file that does not exist yet, and is removed when the test process ends.
pub(crate) fn sqlite_path() -> PathBuf {
    static SHARED: LazyLock<Supervisor> = LazyLock::new(|| Supervisor::new("KILL", true));
    static NEXT: AtomicU32 = AtomicU32::new(0);

    SHARED.directory().join(format!("{}.db", NEXT.fetch_add(1, Ordering::Relaxed)))
}
