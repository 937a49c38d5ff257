//! Which fields of a form may change places.
//!
//! Many parsers build nested values from names with brackets. `a[]` starts a new element or fills
//! the last one, and `a` overwrites `a[b]`, so such fields mean something else in another order.
//! `a[b]` and `a[c]` are independent.

use memchr::memmem;

/// Calls `visit` with each group of fields that keep their order, as rising indices into `names`.
/// The groups come in an order that does not depend on that of the fields.
pub(super) fn for_each_group(names: &[&[u8]], mut visit: impl FnMut(&[usize])) {
    let append = memmem::Finder::new("[]");
    let stems: Vec<_> =
        names.iter().map(|name| &name[..append.find(name).unwrap_or(name.len())]).collect();

    // Sorting step by step puts all that lies within a stem directly after it.
    let steps = |index: usize| stems[index].split(|&byte| byte == b'[');
    let mut order: Vec<_> = (0..names.len()).collect();
    order.sort_unstable_by(|&a, &b| steps(a).cmp(steps(b)));

    let mut rest = &mut order[..];
    while let Some(&outermost) = rest.first() {
        let is_within = |index: &&usize| {
            matches!(stems[**index].strip_prefix(stems[outermost]), Some([] | [b'[', ..]))
        };
        let group;
        (group, rest) = rest.split_at_mut(rest.iter().take_while(is_within).count());
        group.sort_unstable();
        visit(group);
    }
}
