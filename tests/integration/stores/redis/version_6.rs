//! Redis 6.2, which words a script's errors in its own way.
//!
//! Debian no longer has it, so its wording is put on a newer server's errors. To run the other tests
//! on the real one, put it first on the `PATH`.

use redis::{
    Cmd, Pipeline, RedisFuture, Value,
    aio::{ConnectionLike, ConnectionManager},
};
use tower_idempotency::{RedisStore, Store};

use crate::{
    servers::{RedisServer, redis_connection},
    stores::support::*,
};

/// As Redis 6.2.6 gives it, with the hash cut short.
const FULL: &[u8] = b"-ERR Error running script (call to f_2a501fdf): @user_script:1: \
    @user_script: 1: -OOM command not allowed when used memory > 'maxmemory'.\r\n";

#[derive(Clone)]
struct Reworded(ConnectionManager);

impl ConnectionLike for Reworded {
    fn req_packed_command<'a>(&'a mut self, command: &'a Cmd) -> RedisFuture<'a, Value> {
        Box::pin(async {
            match self.0.req_packed_command(command).await? {
                Value::ServerError(error) if error.code() == "OOM" => {
                    redis::parse_redis_value(FULL)
                }
                reply => Ok(reply),
            }
        })
    }

    fn req_packed_commands<'a>(
        &'a mut self,
        commands: &'a Pipeline,
        offset: usize,
        count: usize,
    ) -> RedisFuture<'a, Vec<Value>> {
        self.0.req_packed_commands(commands, offset, count)
    }

    fn get_db(&self) -> i64 {
        self.0.get_db()
    }
}

#[tokio::test]
async fn out_of_memory_is_a_full_store_and_not_an_outage() {
    let server = RedisServer::start(&["--maxmemory", "1"]);
    let store = RedisStore::new(Reworded(redis_connection(&server.url()).await)).await.unwrap();
    assert!(store.insert(&id("new"), &claim()).await.unwrap_err().is_full());
}
