//! What a journal keeps outside its record, so that a step's cost does not grow with the journal.
//!
//! Finished steps and a kept request never change. Once they are large, they are written as a *part*: an
//! entry of its own, which is in the store before the record points to it.

use std::{collections::HashMap, mem, ops::Range, sync::Arc};

use bytes::Bytes;

use super::{
    data::{Data, Phase},
    journal::{Journal, Progress, Step},
};
use crate::store::{RecordId, Version};

/// Finished steps stay in the record until they take about this many bytes there.
const MAX_INLINE_STEPS: usize = 8 << 10;

/// What a stored step takes beside its name and its value.
const STEP_OVERHEAD: usize = 32;

/// A kept request stays in the record until the steps' writes of it add up to this.
pub(crate) const MAX_INLINE_REQUEST: usize = 32 << 10;

/// A writer's steps are in the parts that follow this one.
const REQUEST: u32 = 0;

/// Only one attempt has each owner's id, so no name is used twice.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct PartName {
    /// The id of the attempt that wrote the part. The part was written at this version too.
    pub(crate) writer: Version,
    number: u32,
}

impl PartName {
    pub(crate) fn id(self, record: &RecordId) -> RecordId {
        let name = format!("part-{}-{}", self.writer, self.number);
        record.attached(&name).expect("the name is short and visible")
    }

    pub(crate) fn at(id: &RecordId) -> Option<Self> {
        let (writer, number) = id.attachment()?.strip_prefix("part-")?.split_once('-')?;
        Some(Self { writer: writer.parse().ok()?, number: number.parse().ok()? })
    }

    /// Whether the record, which is `data`, points to this part or may yet come to.
    pub(crate) fn is_needed_by(self, data: &Data) -> bool {
        let mut ranges = data.journal.iter().flat_map(|journal| &journal.parts.0);
        matches!(data.phase, Phase::InFlight { owner, .. } if owner == self.writer)
            || ranges.any(|(by, numbers)| *by == self.writer && numbers.contains(&self.number))
    }
}

/// A part that is about to be written.
pub(crate) struct Part {
    pub(crate) name: PartName,
    /// It has either steps or a kept request, and nothing else.
    pub(crate) content: Journal,
}

/// The names of some parts. They are kept as ranges, so that the record does not grow with each part.
#[derive(Clone, Debug, Default)]
pub(crate) struct Parts(pub(super) Vec<(Version, Range<u32>)>);

impl Parts {
    pub(crate) fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    pub(crate) fn names(self) -> impl Iterator<Item = PartName> + Send {
        let names = |(writer, numbers): (Version, Range<u32>)| {
            numbers.map(move |number| PartName { writer, number })
        };
        self.0.into_iter().flat_map(names)
    }

    pub(crate) fn request(&self) -> Option<PartName> {
        let (writer, _) = self.0.iter().find(|(_, numbers)| numbers.start == REQUEST)?;
        Some(PartName { writer: *writer, number: REQUEST })
    }

    /// Those with steps, in the order in which they were written.
    pub(crate) fn of_steps(&self) -> Self {
        Self(self.0.iter().filter(|(_, numbers)| numbers.start != REQUEST).cloned().collect())
    }

    pub(crate) fn written_by(&self, writer: Version) -> Self {
        Self(self.0.iter().filter(|range| range.0 == writer).cloned().collect())
    }

    pub(crate) fn add(&mut self, PartName { writer, number }: PartName) {
        let ends_here = |(by, numbers): &&mut (Version, Range<u32>)| {
            *by == writer && numbers.start != REQUEST && numbers.end == number
        };
        match self.0.iter_mut().find(ends_here) {
            Some((_, numbers)) => numbers.end += 1,
            None => self.0.push((writer, number..number + 1)),
        }
    }

    pub(crate) fn append(&mut self, other: Self) {
        self.0.extend(other.0);
    }

    /// The number that follows all of those that `writer` has here.
    fn next_number(&self, writer: Version) -> u32 {
        let ends = self.0.iter().filter(|range| range.0 == writer).map(|range| range.1.end);
        ends.fold(REQUEST + 1, u32::max)
    }
}

/// The steps that are in parts. They have all finished, and never change.
#[derive(Clone, Debug, Default)]
pub(crate) struct Archive {
    /// In the order in which they finished.
    steps: Vec<Step>,
    positions: HashMap<String, usize>,
    /// The positions of each item's steps, and under the empty name those of the handler's own.
    items: HashMap<String, Vec<usize>>,
    size: usize,
    /// Zero until a part has been read or written.
    last_finished_at: u64,
}

impl Archive {
    pub(crate) fn steps(&self) -> &[Step] {
        &self.steps
    }

    pub(crate) fn step(&self, name: &str) -> Option<&Step> {
        self.positions.get(name).map(|&position| &self.steps[position])
    }

    /// The steps of `item`, without the first `skipped`.
    pub(crate) fn steps_of<'a>(
        &'a self,
        item: &str,
        skipped: usize,
    ) -> impl Iterator<Item = &'a Step> + use<'a> {
        let positions = self.items.get(item).map_or(&[][..], |positions| &positions[skipped..]);
        positions.iter().map(|&position| &self.steps[position])
    }

    pub(crate) fn size(&self) -> usize {
        self.size
    }

    pub(crate) fn last_finished_at(&self) -> u64 {
        self.last_finished_at
    }

    /// A step that is also `inline` has been given another value since.
    fn extend(&mut self, steps: Vec<Step>, inline: &[Step]) {
        for step in steps {
            self.last_finished_at = self.last_finished_at.max(step.finished_at.unwrap_or(1));
            if inline.iter().all(|newer| newer.name != step.name) {
                self.size += step.size();
                self.positions.insert(step.name.clone(), self.steps.len());
                self.items.entry(step.item().to_owned()).or_default().push(self.steps.len());
                self.steps.push(step);
            }
        }
    }
}

/// The parts of a record as a whole.
impl Data {
    /// What `writer` should move out before it next writes the record, if anything.
    pub(crate) fn next_part(&self, writer: Version) -> Option<Part> {
        let journal = self.journal.as_ref()?;
        journal.request_part(writer).or_else(|| journal.steps_part(self.next_name(writer)))
    }

    /// One part in place of all that the journal has, for a store that has lost the record and so may have
    /// lost those too.
    pub(crate) fn part_for_lost_ones(&self, writer: Version) -> Option<Part> {
        let steps = self.journal.as_ref()?.archive.steps.clone();
        let name = PartName { writer, number: REQUEST + 1 };
        (!steps.is_empty()).then(|| Part { name, content: Journal { steps, ..Journal::default() } })
    }

    /// Has the journal point to that part alone. A retry can bring a kept request again.
    pub(crate) fn replace_parts(&mut self, only: Option<PartName>) {
        if let Some(journal) = &mut self.journal {
            self.spent_parts.append(mem::take(&mut journal.parts));
            only.into_iter().for_each(|name| journal.parts.add(name));
        }
    }

    /// Every part that the store may have, for whoever removes the record.
    pub(crate) fn into_parts(mut self) -> Parts {
        if let (Phase::InFlight { owner: writer, .. }, Some(_)) = (&self.phase, &self.journal) {
            let unconfirmed =
                [self.next_name(*writer), PartName { writer: *writer, number: REQUEST }];
            unconfirmed.into_iter().for_each(|name| self.spent_parts.add(name));
        }
        self.drop_journal();
        self.spent_parts
    }

    fn next_name(&self, writer: Version) -> PartName {
        let parts = self.journal.iter().map(|journal| &journal.parts).chain([&self.spent_parts]);
        PartName { writer, number: parts.map(|it| it.next_number(writer)).fold(0, u32::max) }
    }
}

/// Moving things out to parts, and reading them back.
impl Journal {
    pub(crate) fn request_part(&self, writer: Version) -> Option<Part> {
        let is_costly = |kept: &&Bytes| kept.len() * (self.step_count() + 1) > MAX_INLINE_REQUEST;
        let kept_request = Some(self.kept_request.as_ref().filter(is_costly)?.clone());
        let content = Self { kept_request, ..Self::default() };
        Some(Part { name: PartName { writer, number: REQUEST }, content })
    }

    fn steps_part(&self, name: PartName) -> Option<Part> {
        // One that an operator has given a value may be out of order, and stays.
        let movable = self.steps.iter().filter(|step| {
            matches!(step.progress, Progress::Finished(_))
                && step.finished_at > Some(self.archive.last_finished_at)
        });
        let size: usize = movable.clone().map(|step| step.size() + STEP_OVERHEAD).sum();
        (size > MAX_INLINE_STEPS).then(|| {
            let mut steps: Vec<_> = movable.cloned().collect();
            steps.sort_by_key(|step| step.finished_at);
            Part { name, content: Self { steps, ..Self::default() } }
        })
    }

    /// Takes note that the store has `part`.
    pub(crate) fn point_to(&mut self, Part { name, content }: Part) {
        self.parts.add(name);
        self.kept_request.take_if(|_| content.kept_request.is_some());
        self.steps.retain(|step| content.position(&step.name).is_none());
        self.add_part(content);
    }

    /// Whether it has steps in parts that have not been read.
    pub(crate) fn lacks_parts(&self) -> bool {
        self.archive.last_finished_at == 0 && !self.parts.of_steps().is_empty()
    }

    /// Takes the content of its next part.
    pub(crate) fn add_part(&mut self, content: Self) {
        Arc::make_mut(&mut self.archive).extend(content.steps, &self.steps);
    }

    pub(crate) fn has_kept_request(&self) -> bool {
        self.kept_request.is_some() || self.parts.request().is_some()
    }

    pub(crate) fn drop_kept_request(&mut self) {
        (self.kept_request, self.parts) = (None, self.parts.of_steps());
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::model::journal::Kind;

    const WRITER: Version = Version::from_bits(7);

    #[test]
    fn a_request_moves_out_once_its_writes_add_up() {
        let moves_after = |size: usize| {
            let kept_request = Some(vec![0; size].into());
            let mut journal = Journal { kept_request, ..Journal::default() };
            while journal.request_part(WRITER).is_none() {
                journal.put(&journal.steps.len().to_string(), Kind::Read, Progress::NotApplied, 0);
            }
            journal.steps.len()
        };
        assert_eq!([60_000, 10_000, 1_000].map(moves_after), [0, 3, 32]);
    }

    #[test]
    fn a_record_stays_small_however_many_steps_finish() {
        let mut journal = Journal::default();
        journal.put("begun", Kind::Repeatable, Progress::Begun { stopped_at: None }, 0);
        for number in 1..=5_000 {
            let done = Progress::Finished("1".into());
            journal.put(&number.to_string(), Kind::Repeatable, done, 0).finished_at = Some(number);
            let name = PartName { writer: WRITER, number: journal.parts.next_number(WRITER) };
            journal.steps_part(name).into_iter().for_each(|part| journal.point_to(part));
            assert!(journal.steps.len() <= MAX_INLINE_STEPS / STEP_OVERHEAD);
        }
        assert_eq!((journal.step_count(), journal.parts.0.len()), (5_001, 1));
        assert_eq!(journal.position("begun"), Some(0));
        assert_eq!(journal.step("1").and_then(|step| step.finished_at), Some(1));
    }
}
