//! A table of ours as nfnetlink shows it: reading it back, and changing elements in one transaction.
//!
//! The numbers are those of `linux/netfilter/nf_tables.h`.

use std::collections::BTreeMap;
use std::io;
use std::sync::{Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use super::netlink::{CREATE, DUMP, Request, Socket, array, attribute, attributes};
use super::sets::{SetId, TableCopy};

pub const TABLE: &str = "evpulse";

pub const INET: u8 = 1;
pub const ARP: u8 = 3;
pub const BRIDGE: u8 = 7;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct TableId {
    pub family: u8,
    pub name: &'static str,
}

const BALANCER: TableId = TableId {
    family: INET,
    name: TABLE,
};

/// How many transactions this process has made in tables other than the balancer's. They renew
/// leases all the time, and must not have the balancer's table audited as often.
static OTHER_COMMITS: Mutex<u32> = Mutex::new(0);

fn other_commits() -> MutexGuard<'static, u32> {
    OTHER_COMMITS.lock().unwrap_or_else(PoisonError::into_inner)
}

pub(super) const SUBSYSTEM: u16 = 10;
const BATCH_BEGIN: u16 = 16;
const BATCH_END: u16 = 17;
const HEADER: usize = 4;
const BATCH_HEADER: [u8; HEADER] = [0, 0, 0, SUBSYSTEM as u8];

const GET_TABLE: u16 = SUBSYSTEM << 8 | 1;
const DELETE_TABLE: u16 = SUBSYSTEM << 8 | 2;
const GET_CHAIN: u16 = SUBSYSTEM << 8 | 4;
const GET_RULE: u16 = SUBSYSTEM << 8 | 7;
const GET_SET: u16 = SUBSYSTEM << 8 | 10;
const NEW_ELEMENTS: u16 = SUBSYSTEM << 8 | 12;
const GET_ELEMENTS: u16 = SUBSYSTEM << 8 | 13;
pub(super) const DELETE_ELEMENTS: u16 = SUBSYSTEM << 8 | 14;
const GET_GENERATION: u16 = SUBSYSTEM << 8 | 16;

/// The same in every kind of message about a table or its parts.
const TABLE_NAME: u16 = 1;
const TABLE_FLAGS: u16 = 2;
const CHAIN_HANDLE: u16 = 2;
const CHAIN_NAME: u16 = 3;
const SET_NAME: u16 = 2;
const SET_FLAGS: u16 = 3;
const SET_HANDLE: u16 = 16;
const SET_ELEMENTS: u16 = 3;
const LIST_ITEM: u16 = 1;
const ELEMENT_KEY: u16 = 1;
const ELEMENT_DATA: u16 = 2;
const ELEMENT_TIMEOUT: u16 = 4;
const ELEMENT_EXPIRATION: u16 = 5;
const ELEMENT_USER_DATA: u16 = 6;
const USER_DATA_COMMENT: u8 = 0;
const VALUE: u16 = 1;
const GENERATION_ID: u16 = 1;
const SET_IS_ANONYMOUS: u32 = 1;

/// Keeps a message's list of elements within the 64 KiB of an attribute.
const ELEMENTS_PER_MESSAGE: usize = 256;

#[derive(Clone, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct Element {
    pub key: Vec<u8>,
    /// What a map gives for the key.
    pub data: Option<Vec<u8>>,
    /// How long it has left.
    pub timeout: Option<Duration>,
    /// Of at most 128 bytes. It is written, and not read back.
    pub comment: Option<String>,
}

impl Element {
    pub fn new(key: Vec<u8>, data: Option<Vec<u8>>) -> Self {
        Self {
            key,
            data,
            ..Self::default()
        }
    }
}

/// The changes to one set, in the order in which they are made.
#[derive(Default)]
pub struct Changes {
    /// Keys to delete that may have expired. Deleting a missing key fails the transaction, and
    /// older kernels have no lenient delete, so these are first added.
    pub revive: Vec<Element>,
    pub delete: Vec<Element>,
    pub add: Vec<Element>,
}

/// One transaction.
#[derive(Default)]
pub struct Batch(BTreeMap<(TableCopy, SetId), Changes>);

impl Batch {
    pub fn set(&mut self, copy: TableCopy, set: SetId) -> &mut Changes {
        self.0.entry((copy, set)).or_default()
    }

    /// How many elements it changes.
    pub fn size(&self) -> usize {
        let sets = self.0.values();
        sets.map(|it| it.revive.len() + it.delete.len() + it.add.len())
            .sum()
    }
}

/// The handles of a table's chains and named sets, by name.
pub struct Parts {
    pub chains: BTreeMap<String, u64>,
    pub sets: BTreeMap<String, u64>,
}

/// A table's flags, chains and rules in the kernel's encoding, good only for comparing.
#[derive(Default, PartialEq, Eq)]
pub struct Definition {
    tables: Vec<Vec<u8>>,
    chains: Vec<Vec<u8>>,
    pub rules: Vec<Vec<u8>>,
}

/// After an error the socket may hold stale answers: open another.
pub struct Kernel {
    socket: Socket,
    pub(super) table: TableId,
}

impl Kernel {
    /// For the balancer's table.
    pub fn open() -> io::Result<Self> {
        Self::open_table(BALANCER)
    }

    pub fn open_table(table: TableId) -> io::Result<Self> {
        Socket::open().map(|socket| Self { socket, table })
    }

    /// A number that every transaction in this namespace raises by one, but for those that this
    /// process makes in tables other than the balancer's.
    pub fn generation(&mut self) -> io::Result<u32> {
        let other_commits = other_commits();
        let mut request = Request::default();
        let answers = self.answers(request.message(GET_GENERATION, 0, &[0; HEADER], |_| {}))?;
        (answers.first())
            .and_then(|answer| array(answer, GENERATION_ID))
            .map(|it| u32::from_be_bytes(it).wrapping_sub(*other_commits))
            .ok_or_else(|| io::ErrorKind::InvalidData.into())
    }

    pub fn commit(&mut self, batch: &Batch) -> io::Result<()> {
        let table = self.table;
        self.transaction(|request| {
            for ((copy, set), changes) in &batch.0 {
                table.put_changes(request, &copy.name(&set.name()), changes);
            }
        })
    }

    /// Changes the sets with these names in one transaction.
    pub fn change_sets(&mut self, sets: &[(&str, &Changes)]) -> io::Result<()> {
        let table = self.table;
        self.transaction(|request| {
            for (set, changes) in sets {
                table.put_changes(request, set, changes);
            }
        })
    }

    pub fn delete_table(&mut self) -> io::Result<()> {
        let table = self.table;
        let deleted = self.transaction(|request| table.message(request, DELETE_TABLE, 0, |_| {}));
        match deleted {
            Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(()),
            result => result,
        }
    }

    /// `None` if there is no table, or someone gave it a flag such as `dormant`.
    pub fn parts(&mut self) -> io::Result<Option<Parts>> {
        let flags = |message: &[u8], kind| array(message, kind).map_or(0, u32::from_be_bytes);
        let tables = self.dump(GET_TABLE)?;
        if !tables.iter().any(|table| flags(table, TABLE_FLAGS) == 0) {
            return Ok(None);
        }
        let mut sets = self.dump(GET_SET)?;
        sets.retain(|set| flags(set, SET_FLAGS) & SET_IS_ANONYMOUS == 0);
        Ok(Some(Parts {
            chains: handles(&self.dump(GET_CHAIN)?, CHAIN_NAME, CHAIN_HANDLE),
            sets: handles(&sets, SET_NAME, SET_HANDLE),
        }))
    }

    pub fn definition(&mut self) -> io::Result<Definition> {
        Ok(Definition {
            tables: self.dump(GET_TABLE)?,
            chains: self.dump(GET_CHAIN)?,
            rules: self.dump(GET_RULE)?,
        })
    }

    /// The elements of `set`, sorted by key.
    pub fn elements(&mut self, set: &str) -> io::Result<Vec<Element>> {
        let answers = self.get(GET_ELEMENTS, DUMP, |request| {
            request.text(SET_NAME, set);
        })?;
        let mut elements = parse_elements(&answers);
        elements.sort_unstable();
        // A dump repeats elements if the kernel resizes the set meanwhile.
        elements.dedup_by(|a, b| a.key == b.key);
        Ok(elements)
    }

    pub fn element(&mut self, set: &str, key: &[u8]) -> io::Result<Option<Element>> {
        let answers = self.get(GET_ELEMENTS, 0, |request| {
            list_elements(request, set, &[Element::new(key.to_vec(), None)]);
        });
        match answers {
            Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(None),
            answers => Ok(parse_elements(&answers?).pop()),
        }
    }

    pub(super) fn transaction(&mut self, messages: impl FnOnce(&mut Request)) -> io::Result<()> {
        let mut request = Request::default();
        messages(request.message(BATCH_BEGIN, 0, &BATCH_HEADER, |_| {}));
        request.message(BATCH_END, 0, &BATCH_HEADER, |_| {});
        if self.table == BALANCER {
            return self.socket.command(&request);
        }
        let mut other_commits = other_commits();
        self.socket.command(&request)?;
        *other_commits = other_commits.wrapping_add(1);
        Ok(())
    }

    /// Every object of one kind in our table.
    fn dump(&mut self, kind: u16) -> io::Result<Vec<Vec<u8>>> {
        let mut objects = self.get(kind, DUMP, |_| {})?;
        // Dumps of tables and chains ignore the name that they are given.
        objects.retain(|object| text(object, TABLE_NAME) == Some(self.table.name.as_bytes()));
        Ok(objects)
    }

    /// The attributes of each answer.
    fn get(
        &mut self,
        kind: u16,
        flags: u16,
        filter: impl FnOnce(&mut Request),
    ) -> io::Result<Vec<Vec<u8>>> {
        let mut request = Request::default();
        self.table.message(&mut request, kind, flags, filter);
        self.answers(&request)
    }

    fn answers(&mut self, request: &Request) -> io::Result<Vec<Vec<u8>>> {
        let mut answers = self.socket.answers(request)?;
        for body in &mut answers {
            body.drain(..HEADER.min(body.len()));
        }
        Ok(answers)
    }
}

impl TableId {
    /// Adds a message about this table or one of its parts.
    pub(super) fn message(
        self,
        request: &mut Request,
        kind: u16,
        flags: u16,
        attributes: impl FnOnce(&mut Request),
    ) {
        request.message(kind, flags, &[self.family, 0, 0, 0], |message| {
            message.text(TABLE_NAME, self.name);
            attributes(message);
        });
    }

    pub(super) fn put_changes(self, request: &mut Request, set: &str, changes: &Changes) {
        for (kind, flags, elements) in [
            (NEW_ELEMENTS, CREATE, &changes.revive),
            (DELETE_ELEMENTS, 0, &changes.revive),
            (DELETE_ELEMENTS, 0, &changes.delete),
            (NEW_ELEMENTS, CREATE, &changes.add),
        ] {
            for chunk in elements.chunks(ELEMENTS_PER_MESSAGE) {
                self.message(request, kind, flags, |it| list_elements(it, set, chunk));
            }
        }
    }
}

fn text(message: &[u8], kind: u16) -> Option<&[u8]> {
    attribute(message, kind)?.strip_suffix(&[0])
}

fn handles(objects: &[Vec<u8>], name: u16, handle: u16) -> BTreeMap<String, u64> {
    let named = |object: &Vec<u8>| {
        let name = String::from_utf8_lossy(text(object, name)?).into_owned();
        Some((name, u64::from_be_bytes(array(object, handle)?)))
    };
    objects.iter().filter_map(named).collect()
}

fn list_elements(request: &mut Request, set: &str, elements: &[Element]) {
    request.text(SET_NAME, set);
    request.nested(SET_ELEMENTS, |list| {
        for element in elements {
            list.nested(LIST_ITEM, |item| put_element(item, element));
        }
    });
}

fn parse_elements(answers: &[Vec<u8>]) -> Vec<Element> {
    let value = |item, kind| Some(attribute(attribute(item, kind)?, VALUE)?.to_vec());
    let lists = answers.iter().filter_map(|it| attribute(it, SET_ELEMENTS));
    let elements = lists.flat_map(attributes).map(|(_, item)| Element {
        key: value(item, ELEMENT_KEY).unwrap_or_default(),
        data: value(item, ELEMENT_DATA),
        timeout: array(item, ELEMENT_EXPIRATION)
            .map(|it| Duration::from_millis(u64::from_be_bytes(it))),
        comment: None,
    });
    elements.collect()
}

fn put_element(item: &mut Request, element: &Element) {
    item.nested(ELEMENT_KEY, |key| key.bytes(VALUE, &element.key));
    if let Some(value) = &element.data {
        item.nested(ELEMENT_DATA, |data| data.bytes(VALUE, value));
    }
    if let Some(timeout) = element.timeout {
        item.bytes(ELEMENT_TIMEOUT, &(timeout.as_millis() as u64).to_be_bytes());
    }
    if let Some(comment) = &element.comment {
        let header = [USER_DATA_COMMENT, comment.len() as u8 + 1];
        item.bytes(
            ELEMENT_USER_DATA,
            &[&header, comment.as_bytes(), &[0]].concat(),
        );
    }
}
