//! Stands in for a payment provider without idempotency keys: every call charges.

use std::time::Duration;

use axum::{
    BoxError, Router,
    extract::Path,
    http::{Request, StatusCode},
    routing::post,
};
use hmac::{Hmac, KeyInit, Mac};
use serde::{Deserialize, Serialize};
use sqlx::SqlitePool;
use tokio::time::{sleep, timeout};
use tower::ServiceExt;
use tracing::info;

const TIMEOUT: Duration = Duration::from_secs(3);

/// The header in which the bank signs the body of an [`Event`], in hex.
pub(crate) const SIGNATURE: &str = "bank-signature";

pub(crate) type Signer = Hmac<sha2::Sha256>;

pub(crate) fn new_signer() -> Result<Signer, BoxError> {
    let mut secret = [0; 32];
    getrandom::fill(&mut secret)?;
    Ok(Signer::new_from_slice(&secret)?)
}

#[derive(Serialize, Deserialize)]
pub(crate) struct Charge {
    pub(crate) id: i64,
    pub(crate) status: Status,
}

#[derive(Clone, Copy, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub(crate) enum Status {
    /// The customer has yet to confirm it.
    Pending,
    Paid,
    Declined,
}

/// What the bank sends to the shop's webhook when a charge is no longer pending.
#[derive(Serialize, Deserialize)]
pub(crate) struct Event {
    pub(crate) charge: i64,
    pub(crate) status: Status,
}

impl Charge {
    fn new((id, status): (i64, String)) -> Self {
        let status = match status.as_str() {
            "pending" => Status::Pending,
            "paid" => Status::Paid,
            _ => Status::Declined,
        };
        Self { id, status }
    }

    /// Where the customer confirms it.
    pub(crate) fn page(&self) -> String {
        format!("/bank/charges/{}", self.id)
    }
}

#[derive(Clone)]
pub(crate) struct Bank(pub(crate) SqlitePool);

impl Bank {
    /// The card `declined` is declined, and `secure` needs a confirmation. The card `slow` is charged, and
    /// the answer takes a minute.
    pub(crate) async fn charge(
        &self,
        reference: &str,
        card: &str,
        amount: i64,
    ) -> Result<Charge, BoxError> {
        let status = match card {
            "declined" => "declined",
            "secure" => "pending",
            _ => "paid",
        };
        let call = async {
            let insert = sqlx::query("INSERT INTO charges VALUES (NULL, $1, $2, $3)");
            let done = insert.bind(reference).bind(amount).bind(status).execute(&self.0).await?;
            info!(reference, amount, status, "bank: charge");
            if card == "slow" {
                sleep(Duration::from_mins(1)).await;
            }
            Ok(Charge::new((done.last_insert_rowid(), status.to_owned())))
        };
        timeout(TIMEOUT, call).await.map_err(|_| "the bank did not answer in time")?
    }

    /// A look-up that fails must be an `Err`, never `None`.
    pub(crate) async fn find(&self, reference: &str) -> Result<Option<Charge>, BoxError> {
        let select = sqlx::query_as("SELECT id, status FROM charges WHERE reference = $1");
        let row = select.bind(reference).fetch_optional(&self.0).await?;
        info!(reference, is_found = row.is_some(), "bank: find");
        Ok(row.map(Charge::new))
    }

    /// Gives `None` while the charge is pending.
    pub(crate) async fn final_status(&self, id: i64) -> sqlx::Result<Option<Status>> {
        let select = sqlx::query_as("SELECT id, status FROM charges WHERE id = $1");
        let charge = Charge::new(select.bind(id).fetch_one(&self.0).await?);
        Ok(Some(charge.status).filter(|&status| status != Status::Pending))
    }

    /// Refunds a charge that is paid, and voids one that is pending. A repeat changes nothing.
    pub(crate) async fn reverse(&self, id: i64) -> sqlx::Result<()> {
        let reverse = "UPDATE charges SET status = 'reversed' WHERE id = $1 AND status IN ('pending', 'paid')";
        let done = sqlx::query(reverse).bind(id).execute(&self.0).await?;
        info!(id, is_reversed = done.rows_affected() > 0, "bank: reverse");
        Ok(())
    }

    pub(crate) async fn pending(&self) -> sqlx::Result<Vec<Charge>> {
        let select = sqlx::query_as("SELECT id, status FROM charges WHERE status = 'pending'");
        Ok(select.fetch_all(&self.0).await?.into_iter().map(Charge::new).collect())
    }

    /// The bank's own page, where a customer says `yes` or `no`. It is no part of a shop, so do not copy it.
    pub(crate) fn page(&self, webhook: Router, signer: Signer) -> Router {
        let bank = self.clone();
        let page = async move |Path(id): Path<i64>, word: String| {
            let status = match word.trim().to_lowercase().as_str() {
                "yes" => "paid",
                "no" => "declined",
                _ => return (StatusCode::BAD_REQUEST, "Send yes or no.\n".to_owned()),
            };
            match bank.decide(id, status, webhook, signer).await {
                Ok(true) => (StatusCode::OK, format!("The charge is {status}.\n")),
                Ok(false) => (StatusCode::CONFLICT, "That charge is not pending.\n".to_owned()),
                Err(error) => (StatusCode::INTERNAL_SERVER_ERROR, format!("{error}\n")),
            }
        };
        Router::new().route("/bank/charges/{id}", post(page))
    }

    /// Tells the shop once. If that is lost, the look-up of its wait finds the status.
    async fn decide(
        &self,
        id: i64,
        status: &str,
        webhook: Router,
        signer: Signer,
    ) -> Result<bool, BoxError> {
        let update = "UPDATE charges SET status = $2 WHERE id = $1 AND status = 'pending'";
        if sqlx::query(update).bind(id).bind(status).execute(&self.0).await?.rows_affected() == 0 {
            return Ok(false);
        }
        let event = Event { charge: id, status: Charge::new((id, status.to_owned())).status };
        let body = serde_json::to_string(&event)?;
        let signature = hex::encode(signer.chain_update(&body).finalize().into_bytes());
        let request = Request::post("/webhooks/bank").header(SIGNATURE, signature).body(body)?;
        let answer = webhook.oneshot(request).await?.status();
        info!(id, status, %answer, "bank: webhook");
        Ok(true)
    }
}
