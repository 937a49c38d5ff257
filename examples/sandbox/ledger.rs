//! The effect: one line for each execution, in a file that several processes may share.

use std::{
    collections::HashMap,
    fs::{File, OpenOptions},
    io::{self, BufRead, BufReader, Write},
    path::Path,
    sync::Mutex,
};

use memchr::memmem;
use serde::{Deserialize, Serialize};

/// How every line starts. It cannot occur elsewhere, because JSON escapes the quotes in a string.
const LINE_START: &[u8] = br#"{"id":"#;

#[derive(Serialize)]
pub(crate) struct Line {
    pub(crate) id: String,
    pub(crate) tenant: String,
    pub(crate) key: Option<String>,
}

/// The line of one call of an order's step.
#[derive(Serialize)]
pub(crate) struct StepLine<'a> {
    #[serde(flatten)]
    pub(crate) line: &'a Line,
    pub(crate) step: &'a str,
    /// The step's key.
    pub(crate) r#ref: &'a str,
}

/// What look-ups read of either kind of line.
#[derive(Deserialize)]
struct AnyLine {
    id: String,
    tenant: String,
    key: Option<String>,
    r#ref: Option<String>,
}

/// What a line is found by.
#[derive(PartialEq, Eq, Hash)]
enum Label {
    Payment { tenant: String, key: Option<String> },
    Step(String),
}

pub(crate) struct Ledger {
    /// `None` if nobody will ever read the lines.
    file: Option<File>,
    index: Mutex<Option<Index>>,
}

/// The lines read so far, so that a look-up reads only what has been added since.
struct Index {
    reader: BufReader<File>,
    /// A line that another process is still writing.
    unfinished: Vec<u8>,
    ids: HashMap<Label, String>,
}

impl Index {
    fn catch_up(&mut self) -> io::Result<()> {
        loop {
            if !self.unfinished.ends_with(b"\n") {
                self.reader.read_until(b'\n', &mut self.unfinished)?;
            }
            if !self.unfinished.ends_with(b"\n") {
                return Ok(());
            }
            // A kill can cut a write short. That is no effect, and the next line is appended to it.
            let start = memmem::rfind(&self.unfinished, LINE_START).unwrap_or(0);
            let line = &self.unfinished[start..];
            // A line that cannot be read may be the one we look for, so it fails every look-up.
            let AnyLine { id, tenant, key, r#ref } = serde_json::from_slice(line)?;
            self.ids.insert(r#ref.map_or(Label::Payment { tenant, key }, Label::Step), id);
            self.unfinished.clear();
        }
    }
}

impl Ledger {
    /// Opens the file at `path`. Without one, a ledger that `is_searched` gets a temporary file.
    pub(crate) fn open(path: Option<&Path>, is_searched: bool) -> io::Result<Self> {
        let temporary =
            (path.is_none() && is_searched).then(tempfile::NamedTempFile::new).transpose()?;
        let Some(path) = path.or(temporary.as_ref().map(|file| file.path())) else {
            return Ok(Self { file: None, index: Mutex::new(None) });
        };
        let named = |error: io::Error| io::Error::other(format!("{}: {error}", path.display()));
        let file = OpenOptions::new().create(true).append(true).open(path).map_err(named)?;
        let reader = BufReader::new(File::open(path).map_err(named)?);
        let mut index = Index { reader, unfinished: Vec::new(), ids: HashMap::new() };
        if is_searched {
            // Left to the first look-up, a long file would hold up the runtime while leases lapse.
            // That look-up meets any error again.
            let _ = index.catch_up();
        }
        Ok(Self { file: Some(file), index: Mutex::new(Some(index)) })
    }

    /// One write, made on the handler's own thread: handed to another, it could land after the
    /// handler had been stopped.
    pub(crate) fn append(&self, line: &impl Serialize) -> io::Result<()> {
        let Some(mut file) = self.file.as_ref() else { return Ok(()) };
        file.write_all((serde_json::to_string(line)? + "\n").as_bytes())
    }

    /// The id of the latest payment of a key.
    pub(crate) fn find(&self, tenant: &str, key: &str) -> io::Result<Option<String>> {
        self.latest(&Label::Payment { tenant: tenant.to_owned(), key: Some(key.to_owned()) })
    }

    /// The id of the latest call of the step that has this key.
    pub(crate) fn find_step(&self, key: &str) -> io::Result<Option<String>> {
        self.latest(&Label::Step(key.to_owned()))
    }

    fn latest(&self, label: &Label) -> io::Result<Option<String>> {
        let mut index = self.index.lock().map_err(|_| io::Error::other("a look-up panicked"))?;
        let index = index.as_mut().ok_or_else(|| io::Error::other("there is no ledger"))?;
        index.catch_up()?;
        Ok(index.ids.get(label).cloned())
    }
}
