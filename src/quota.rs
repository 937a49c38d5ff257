//! Shares a limited amount among scopes, so that none of them can take all of it.
//!
//! The last quarter of a limit is a reserve, open only to scopes that hold little. A single-tenant
//! application has nobody to share with, and may use the whole.

use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};

/// Scopes are counted in this many buckets, so that counting needs no map. Scopes that meet in one
/// bucket lose only their right to the reserve.
const BUCKETS: usize = 1024;

/// A scope holds little while it has no more than this fraction of the limit, or one item.
const SMALL_SHARE: usize = 64;

/// The bucket that a scope is counted in, or none in a single-tenant application.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Share(Option<u16>);

impl Share {
    pub(crate) fn of(scope: impl AsRef<[u8]>) -> Self {
        let scope = scope.as_ref();
        let hash = scope
            .iter()
            .fold(0_u32, |hash, &byte| (hash ^ u32::from(byte)).wrapping_mul(0x9e37_79b1));
        Self((!scope.is_empty()).then_some((hash >> (u32::BITS - BUCKETS.ilog2())) as u16))
    }
}

pub(crate) struct Quota {
    total: AtomicUsize,
    buckets: Box<[AtomicUsize]>,
}

impl Default for Quota {
    fn default() -> Self {
        Self { total: 0.into(), buckets: (0..BUCKETS).map(|_| 0.into()).collect() }
    }
}

impl Quota {
    pub(crate) fn used(&self) -> usize {
        self.total.load(SeqCst)
    }

    /// Takes `amount` if the scope may have it.
    pub(crate) fn try_take(&self, share: Share, amount: usize, limit: usize) -> bool {
        let (total, held) = self.take(share, amount);
        let (open, little) = (limit - limit / 4, (limit / SMALL_SHARE).max(amount));
        let fits = match held {
            None => total <= limit,
            Some(_) if total <= open => true,
            Some(held) => held <= little && (total <= limit || self.counted(open, little) <= limit),
        };
        if !fits {
            self.give_back(share, amount);
        }
        fits
    }

    /// Takes `amount` whatever the limit, for work that cannot be turned away any more. Gives the new
    /// total, and what the scope now holds.
    pub(crate) fn take(&self, share: Share, amount: usize) -> (usize, Option<usize>) {
        let add = |counter: &AtomicUsize| counter.fetch_add(amount, SeqCst) + amount;
        (add(&self.total), self.bucket(share).map(add))
    }

    /// Gives the new total.
    pub(crate) fn give_back(&self, share: Share, amount: usize) -> usize {
        self.bucket(share).inspect(|bucket| _ = bucket.fetch_sub(amount, SeqCst));
        self.total.fetch_sub(amount, SeqCst) - amount
    }

    /// The total, without what the large scopes have been forced to take beyond the `open` part.
    /// That excess must not shut the others out of the reserve.
    fn counted(&self, open: usize, little: usize) -> usize {
        let held = self.buckets.iter().map(|bucket| bucket.load(SeqCst));
        let large: usize = held.filter(|&held| held > little).sum();
        self.used().saturating_sub(large.saturating_sub(open))
    }

    fn bucket(&self, share: Share) -> Option<&AtomicUsize> {
        share.0.map(|index| &self.buckets[usize::from(index)])
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const LIMIT: usize = 640;

    fn fill(quota: &Quota, scope: &str) -> usize {
        (0..2 * LIMIT).take_while(|_| quota.try_take(Share::of(scope), 1, LIMIT)).count()
    }

    #[test]
    fn one_scope_leaves_a_reserve_that_others_share() {
        let quota = Quota::default();
        assert_eq!([fill(&quota, "hog"), fill(&quota, "a"), fill(&quota, "b")], [480, 10, 10]);
        (0..100).for_each(|n| _ = fill(&quota, &format!("tenant-{n}")));
        assert_eq!(quota.used(), LIMIT);
    }

    #[test]
    fn a_single_tenant_may_have_it_all() {
        assert_eq!(fill(&Quota::default(), ""), LIMIT);
    }

    #[test]
    fn a_scope_that_is_forced_past_the_limit_does_not_shut_others_out() {
        let quota = Quota::default();
        quota.take(Share::of("hog"), 2 * LIMIT);
        assert_eq!([fill(&quota, "hog"), fill(&quota, "a")], [0, 10]);
        assert_eq!(quota.give_back(Share::of("hog"), 2 * LIMIT), 10);
    }
}
