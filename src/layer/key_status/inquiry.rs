//! Finds and cancels the record that a client means by a key, as far as that client may.

use std::{future::ready, time::Duration};

use http::request::Parts;

use crate::{
    engine::{
        CallerDigest, Cancellation, Protocol, Record, bound_to_another_caller,
        cancel::{Force, cancel},
    },
    key::Part,
    layer::{Dialect, config::Config},
    model::rejections::credentials_changed,
    operator::State,
    rejection::{Code, Rejection},
    store::RecordId,
};

/// One client's question about one key.
pub(super) struct Inquiry<'a> {
    config: &'a Config,
    spellings: Vec<Spelling>,
}

/// One id that the key's record may have, and who the client is to that record.
struct Spelling {
    id: RecordId,
    caller: Option<CallerDigest>,
    credentials: Option<CallerDigest>,
    /// Whether a request that is still on its way could make its record here.
    takes_new_records: bool,
}

impl Spelling {
    fn allow(&self, record: &Record) -> Result<(), Rejection> {
        if record.data.request.has_other_credentials(self.credentials) {
            Err(credentials_changed())
        } else if record.is_hidden_from(self.caller) {
            Err(bound_to_another_caller())
        } else {
            Ok(())
        }
    }

    /// A job's value was never meant for a client.
    fn show(&self, record: Option<Box<Record>>) -> Result<Option<Box<Record>>, Rejection> {
        record.iter().try_for_each(|record| self.allow(record))?;
        Ok(record.filter(|record| record.protocol() != Protocol::Job))
    }
}

impl<'a> Inquiry<'a> {
    pub(super) async fn new(
        config: &'a Config,
        head: &Parts,
        key: &str,
    ) -> Result<Self, Rejection> {
        Part::Key.check(key)?;
        let path = path_of_key(config, head)?;
        let new_spellings = config.key_source.new_spellings(key);
        let mut spellings = Vec::new();
        for spelling in config.key_source.spellings(key) {
            let id = config.record_id_at(head, path, &spelling)?;
            spellings.push(Spelling {
                caller: config.caller_of(&id, head)?,
                credentials: config.credentials_of(&id, head).await?,
                takes_new_records: new_spellings.contains(&spelling),
                id,
            });
        }
        Ok(Self { config, spellings })
    }

    /// The key's record. If its operation is under way, its end is waited for until `limit` has passed.
    pub(super) async fn record(
        &self,
        limit: Option<Duration>,
    ) -> Result<Option<Box<Record>>, Rejection> {
        match (self.find().await?, limit) {
            (Some((spelling, record)), Some(limit)) if record.is_under_way() => {
                drop(record);
                spelling.show(self.config.engine.read_at_end(&spelling.id, limit).await?)
            }
            (found, _) => Ok(found.map(|(_, record)| record)),
        }
    }

    /// Cancels the key's operation, or else makes the key void in every spelling that a late request could
    /// take. Gives the answer, and the record that it is about.
    pub(super) async fn cancel(
        &self,
        force: Force,
    ) -> Result<(Cancellation, Option<Box<Record>>), Rejection> {
        let engine = &self.config.engine;
        let found = self.find().await?;
        let targets = match found.filter(|(_, record)| record.state() != State::Cancelled) {
            Some((spelling, _)) => vec![spelling],
            // The layer prefers the earlier ones, where a void key would hide a record at a later one.
            None => self.spellings.iter().rev().filter(|it| it.takes_new_records).collect(),
        };
        let mut answer = (Cancellation::TooLate, None);
        for spelling in targets {
            let allow = |record: Record| {
                ready(match record.protocol() {
                    Protocol::Job => Err(bound_to_another_caller()),
                    _ => spelling.allow(&record),
                })
            };
            let cancellation = cancel(engine, &spelling.id, force, allow).await?;
            answer = (cancellation, spelling.show(engine.read(&spelling.id).await?)?);
            if cancellation != Cancellation::Cancelled {
                break;
            }
        }
        Ok(answer)
    }

    async fn find(&self) -> Result<Option<(&Spelling, Box<Record>)>, Rejection> {
        for spelling in &self.spellings {
            if let Some(record) = spelling.show(self.config.engine.read(&spelling.id).await?)? {
                return Ok(Some((spelling, record)));
            }
        }
        Ok(None)
    }
}

/// Where keys belong to one path each, the query names it.
fn path_of_key<'a>(config: &Config, head: &'a Parts) -> Result<&'a str, Rejection> {
    if config.renderer.dialect != Dialect::AgenticCommerce {
        return Ok("");
    }
    let mut parameters = head.uri.query().unwrap_or_default().split('&');
    let path = parameters.find_map(|parameter| parameter.strip_prefix("path="));
    // Any other text would name a key that no request has, and a cancel of it would stop nothing.
    let is_path = |path: &&str| percent_encoding::percent_decode_str(path).next() == Some(b'/');
    let cause = "a key belongs to one endpoint here, and the query has no `path` that names it";
    path.filter(is_path).ok_or_else(|| Rejection::bad_input(Code::KeyInvalid, cause))
}
