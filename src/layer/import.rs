//! Takes over the records of the system that the layer replaces.

use bytes::Bytes;
use http::Request;

use super::{IdempotencyLayer, RequestBody, content::full_uri, protocol::Call};
use crate::{
    engine::{self, Reply},
    rejection::Rejection,
    store::Store,
};

impl<S: Store> IdempotencyLayer<S> {
    /// Records a request that an earlier system has answered, so that its retries get `reply`. Gives
    /// `false`, and changes nothing, if the key already has a record.
    ///
    /// Build `request` as this layer would have got it: with its full path, its key, and whatever its
    /// scope and its caller come from. If its body was not kept, give `None`. Every request with that
    /// key, method and path then counts as its retry.
    ///
    /// ```
    /// use tower_idempotency::{IdempotencyLayer, MemoryStore, Reply, Scope};
    ///
    /// # #[tokio::main(flavor = "current_thread")]
    /// # async fn main() -> Result<(), Box<dyn std::error::Error>> {
    /// let layer = IdempotencyLayer::new(MemoryStore::new(), Scope::header("x-tenant-id"));
    /// let request = http::Request::post("/charges")
    ///     .header("x-tenant-id", "acme")
    ///     .header("idempotency-key", "order-17")
    ///     .header("content-type", "application/json")
    ///     .body(Some(r#"{"amount": 100}"#.into()))?;
    /// let reply = Reply::json(http::StatusCode::CREATED, &serde_json::json!({"id": "ch_1"}))?;
    /// assert!(layer.import(request, reply).await?);
    /// # Ok(())
    /// # }
    /// ```
    ///
    /// # Errors
    ///
    /// If the layer would refuse the request, or if the store fails. The call can be repeated.
    pub async fn import(
        &self,
        request: Request<Option<Bytes>>,
        reply: Reply,
    ) -> Result<bool, Rejection> {
        let (config, (head, body)) = (&self.config, request.into_parts());
        let call = Call::of(&head.headers, || None);
        let (protocol, fingerprinter) = (call.protocol(), &config.fingerprinter);
        let mut key = config.key_source.find_in_head(&head)?;
        let mut request = match &body {
            Some(body) => {
                if config.key_source.reads_body(&head, protocol, fingerprinter) {
                    config.key_source.find_in_body(
                        (&head, body),
                        protocol,
                        fingerprinter,
                        &mut key,
                    )?;
                }
                let body = RequestBody::<()>::buffered(body.clone().into());
                config.request(&head, &body, call, None)?
            }
            None => {
                let endpoint = (head.method.as_str(), full_uri(&head).path());
                engine::Request::with_any_content(protocol, endpoint)
            }
        };
        let id = config.record_id(&head, &key.ok_or_else(|| config.key_missing())?.text()?)?;
        config.identify(&mut request, &id, &head)?;
        config.engine.import_request(&id, request, reply).await
    }
}
