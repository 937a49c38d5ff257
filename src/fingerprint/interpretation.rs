//! What can change how a handler reads a request, although the fingerprint does not count it.
//!
//! Fingerprints are stored, and derived keys are made from them, so they cannot start to count more.
//! This is a stored format too: `docs/formats.md` specifies it.

use std::num::NonZeroU64;

use http::header::HOST;

use super::{
    content::{Content, DEPTH_CEILING},
    form::{self, Form},
    hasher::Hasher,
    json,
    media::{self, Media, MediaType},
    selection::Shadowed,
};

/// The byte before each fact.
mod tag {
    pub(super) const AUTHORITY: u8 = b'a';
    pub(super) const QUERY_ORDER: u8 = b'q';
    pub(super) const MEDIA_TYPE: u8 = b't';
    pub(super) const FORM_ORDER: u8 = b'f';
    pub(super) const COVERED: u8 = b'c';
}

/// The facts about one request. Most requests have none, and then nothing is hashed.
#[derive(Default)]
pub(super) struct Interpretation(Option<Hasher>);

impl Interpretation {
    /// HTTP/2 has an authority where HTTP/1 has a `Host` header.
    pub(super) fn add_authority(&mut self, content: &Content<'_>) {
        let Some(authority) = content.authority.map(str::as_bytes) else { return };
        if !content.values(&HOST).any(|host| host.eq_ignore_ascii_case(authority)) {
            self.fact(tag::AUTHORITY).framed(authority.to_ascii_lowercase());
        }
    }

    pub(super) fn add_query(&mut self, query: &str, excluded: &[String]) {
        self.add_order(tag::QUERY_ORDER, query.as_bytes(), excluded);
    }

    pub(super) fn add_body(&mut self, content: &Content<'_>, shadowed: &[Shadowed]) {
        let (body, content_type) = (&content.body[..], content.body_type());
        if content.body_digest.is_some() {
            return MediaType::parse(content_type, None).write(self.fact(tag::MEDIA_TYPE));
        }
        if body.is_empty() || content_type == b"application/json" && shadowed.is_empty() {
            return;
        }
        if !media::is_commonest(content_type) {
            let media_type = MediaType::parse(content_type, Some(body));
            if !media_type.is_told_by_fingerprint() {
                media_type.write(self.fact(tag::MEDIA_TYPE));
            }
        }
        match Media::of(content_type) {
            Media::Form => self.add_order(tag::FORM_ORDER, body, &[]),
            Media::Json => shadowed.iter().for_each(|covered| self.add_covered(body, covered)),
            _ => {}
        }
    }

    /// 1 if there are no facts, and never otherwise.
    pub(super) fn finish(&mut self) -> NonZeroU64 {
        let Some(hasher) = &mut self.0 else { return NonZeroU64::MIN };
        let [a, b, c, d, e, f, g, h, ..] = hasher.finish();
        NonZeroU64::MIN.saturating_add(u64::from_be_bytes([a, b, c, d, e, f, g, h]).max(1))
    }

    /// The fingerprint has the order of each name's values, so only the names are needed here.
    fn add_order(&mut self, tag: u8, form: &[u8], excluded: &[String]) {
        if form.is_empty() || !form::has_bracket(form) {
            return;
        }
        let form = Form::parse(form, excluded);
        let names = form.names();
        form::for_each_group(&names, |group| {
            let members = group.iter().map(|&index| names[index]);
            if members.clone().any(|name| name != names[group[0]]) {
                self.fact(tag).list(members);
            }
        });
    }

    fn add_covered(&mut self, body: &[u8], Shadowed { pointer, node }: &Shadowed) {
        let found = json::find(body, pointer);
        let Some(value) = found.value else { return };
        let hasher = self.fact(tag::COVERED);
        hasher.framed(pointer.to_string());
        let is_written = !found.is_repeated
            && json::parse(value, node, DEPTH_CEILING, |document| document.write(hasher)).is_ok();
        if !is_written {
            hasher.byte(0);
            hasher.framed(body);
        }
        // No canonical JSON holds this byte.
        hasher.byte(0xff);
    }

    fn fact(&mut self, tag: u8) -> &mut Hasher {
        let hasher = self.0.get_or_insert_with(Hasher::new);
        hasher.byte(tag);
        hasher
    }
}
