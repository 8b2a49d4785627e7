//! Writes a small table over netlink, without the `nft` program. Unlike that, it can have the kernel
//! mend a checksum after a change to any bytes.
//!
//! The numbers are those of `linux/netfilter/nf_tables.h`.

use std::io;

use super::kernel::{Changes, DELETE_ELEMENTS, Kernel, SUBSYSTEM, TableId};
use super::netlink::{CREATE, Request};

const NEW_TABLE: u16 = SUBSYSTEM << 8;
const NEW_CHAIN: u16 = SUBSYSTEM << 8 | 3;
const NEW_RULE: u16 = SUBSYSTEM << 8 | 6;
const DELETE_RULES: u16 = SUBSYSTEM << 8 | 8;
const NEW_SET: u16 = SUBSYSTEM << 8 | 9;
const APPEND: u16 = 0x800;

const TABLE_FLAGS: u16 = 2;
const CHAIN_NAME: u16 = 3;
const CHAIN_HOOK: u16 = 4;
const CHAIN_POLICY: u16 = 5;
const CHAIN_TYPE: u16 = 7;
const SET_NAME: u16 = 2;
const SET_FLAGS: u16 = 3;
const SET_KEY_TYPE: u16 = 4;
const SET_KEY_LENGTH: u16 = 5;
const SET_DATA_TYPE: u16 = 6;
const SET_DATA_LENGTH: u16 = 7;
const SET_ID: u16 = 10;
const SET_IS_MAP: u32 = 0x08;
const SET_HAS_TIMEOUTS: u32 = 0x10;
const RULE_CHAIN: u16 = 2;
const RULE_EXPRESSIONS: u16 = 4;

const DROP: i32 = 0;
const ACCEPT: i32 = 1;
const JUMP: i32 = -3;
const GOTO: i32 = -4;
const RETURN: i32 = -5;
const VERDICT_REGISTER: u32 = 0;
/// The first of the 32-bit registers, which holds keys and whatever is compared.
const KEY_REGISTER: u32 = 8;
/// The first beyond the longest key, which holds what a map gives.
const VALUE_REGISTER: u32 = 16;
const INTERNET_CHECKSUM: u32 = 1;

/// A type, by the number under which `nft` lists its values.
#[derive(Clone, Copy)]
pub enum Type {
    Ipv4Address = 7,
    Ipv6Address = 8,
    Mac = 9,
    /// Unlike an index, it lets a saved ruleset load before its interface exists.
    InterfaceName = 41,
}

impl Type {
    fn length(self) -> u32 {
        match self {
            Self::Ipv4Address => 4,
            Self::Mac => 6,
            Self::Ipv6Address | Self::InterfaceName => 16,
        }
    }
}

/// Its elements may have timeouts.
pub struct Map {
    pub name: &'static str,
    /// In a key of several types, each is a multiple of 4 bytes long.
    pub key: &'static [Type],
    pub value: Type,
}

#[derive(Clone, Copy)]
pub enum Meta {
    EtherType = 1,
    InputName = 6,
    OutputName = 7,
    TransportProtocol = 16,
    PacketType = 19,
}

#[derive(Clone, Copy)]
pub enum Header {
    Link = 0,
    Network = 1,
    Transport = 2,
}

/// Something that a rule reads or writes.
#[derive(Clone, Copy)]
pub enum Field {
    Meta(Meta),
    /// By offset and length.
    Bytes(Header, u32, u32),
}

/// A part of a rule. One that does not match, or lies beyond the packet's end, ends the rule.
#[derive(Clone, Copy)]
pub enum Statement {
    /// The field starts with these bytes.
    Is(Field, &'static [u8]),
    /// Between these two, both included.
    Within(Field, u8, u8),
    /// The map has the key that the fields make. Later statements write its value.
    InMap(&'static [Field], &'static str),
    /// Gives later statements this value to write.
    Value(&'static [u8]),
    /// Gives later statements this field to write.
    Read(Field),
    Write(Field),
    /// Also mends the checksum at this offset in the field's header.
    WriteChecksummed(Field, u32),
    Accept,
    Drop,
    Return,
    Jump(&'static str),
    Goto(&'static str),
}

pub struct Chain {
    pub name: &'static str,
    /// The number of its hook in the table's family, and its priority.
    pub hook: Option<(u32, i32)>,
    pub rules: &'static [&'static [Statement]],
}

pub struct Ruleset {
    pub table: TableId,
    pub maps: &'static [Map],
    pub chains: &'static [Chain],
}

impl Kernel {
    /// Gives the table these rules and no others, and its sets only these elements, in one
    /// transaction. Hooks that it has already stay, so that no packet slips past them.
    pub fn define(&mut self, ruleset: &Ruleset, elements: &[(&str, &Changes)]) -> io::Result<()> {
        let table = self.table;
        self.transaction(|request| {
            table.message(request, NEW_TABLE, CREATE, |it| number(it, TABLE_FLAGS, 0));
            table.message(request, DELETE_RULES, 0, |_| {});
            for (id, set) in (1..).zip(ruleset.maps) {
                table.message(request, NEW_SET, CREATE, |it| set.put(it, id));
                table.message(request, DELETE_ELEMENTS, 0, |it| {
                    it.text(SET_NAME, set.name)
                });
            }
            for chain in ruleset.chains {
                table.message(request, NEW_CHAIN, CREATE, |it| chain.put(it));
            }
            for chain in ruleset.chains {
                for rule in chain.rules {
                    table.message(request, NEW_RULE, CREATE | APPEND, |message| {
                        message.text(RULE_CHAIN, chain.name);
                        message.nested(RULE_EXPRESSIONS, |list| {
                            rule.iter().for_each(|it| it.put(list));
                        });
                    });
                }
            }
            for (set, changes) in elements {
                table.put_changes(request, set, changes);
            }
        })
    }
}

fn number(request: &mut Request, kind: u16, value: u32) {
    request.bytes(kind, &value.to_be_bytes());
}

impl Map {
    fn put(&self, message: &mut Request, id: u32) {
        message.text(SET_NAME, self.name);
        number(message, SET_ID, id);
        let key = self.key.iter();
        let types = key.clone().fold(0, |types, &it| types << 6 | it as u32);
        number(message, SET_KEY_TYPE, types);
        number(message, SET_KEY_LENGTH, key.map(|it| it.length()).sum());
        number(message, SET_FLAGS, SET_IS_MAP | SET_HAS_TIMEOUTS);
        number(message, SET_DATA_TYPE, self.value as u32);
        number(message, SET_DATA_LENGTH, self.value.length());
    }
}

impl Chain {
    fn put(&self, message: &mut Request) {
        message.text(CHAIN_NAME, self.name);
        if let Some((hook, priority)) = self.hook {
            message.text(CHAIN_TYPE, "filter");
            number(message, CHAIN_POLICY, ACCEPT.cast_unsigned());
            message.nested(CHAIN_HOOK, |it| {
                number(it, 1, hook);
                number(it, 2, priority.cast_unsigned());
            });
        }
    }
}

/// Adds one expression. Its attributes are numbered from 1, in the order of the kernel's header.
fn expression(list: &mut Request, name: &str, attributes: impl FnOnce(&mut Request)) {
    list.nested(1, |item| {
        item.text(1, name);
        item.nested(2, attributes);
    });
}

impl Field {
    fn registers(self) -> u32 {
        match self {
            Self::Meta(Meta::InputName | Meta::OutputName) => Type::InterfaceName.length() / 4,
            Self::Meta(_) => 1,
            Self::Bytes(.., length) => length.div_ceil(4),
        }
    }

    fn load(self, list: &mut Request, register: u32) {
        self.access(list, |it| number(it, 1, register));
    }

    fn write(self, list: &mut Request, checksum: Option<u32>) {
        self.access(list, |it| {
            let source = if matches!(self, Self::Meta(_)) { 3 } else { 5 };
            number(it, source, VALUE_REGISTER);
            if let Some(offset) = checksum {
                number(it, 6, INTERNET_CHECKSUM);
                number(it, 7, offset);
            }
        });
    }

    fn access(self, list: &mut Request, register: impl FnOnce(&mut Request)) {
        match self {
            Self::Meta(key) => expression(list, "meta", |it| {
                number(it, 2, key as u32);
                register(it);
            }),
            Self::Bytes(header, offset, length) => expression(list, "payload", |it| {
                number(it, 2, header as u32);
                number(it, 3, offset);
                number(it, 4, length);
                register(it);
            }),
        }
    }
}

impl Statement {
    fn put(self, list: &mut Request) {
        const EQUAL: u32 = 0;
        const AT_MOST: u32 = 3;
        const AT_LEAST: u32 = 5;
        match self {
            Self::Is(field, value) => {
                field.load(list, KEY_REGISTER);
                compare(list, EQUAL, value);
            }
            Self::Within(field, first, last) => {
                field.load(list, KEY_REGISTER);
                compare(list, AT_LEAST, &[first]);
                compare(list, AT_MOST, &[last]);
            }
            Self::InMap(key, map) => look_up(list, key, map),
            Self::Read(field) => field.load(list, VALUE_REGISTER),
            Self::Value(value) => immediate(list, VALUE_REGISTER, |it| it.bytes(1, value)),
            Self::Write(field) => field.write(list, None),
            Self::WriteChecksummed(field, offset) => field.write(list, Some(offset)),
            Self::Accept => verdict(list, ACCEPT, None),
            Self::Drop => verdict(list, DROP, None),
            Self::Return => verdict(list, RETURN, None),
            Self::Jump(chain) => verdict(list, JUMP, Some(chain)),
            Self::Goto(chain) => verdict(list, GOTO, Some(chain)),
        }
    }
}

fn compare(list: &mut Request, operator: u32, value: &[u8]) {
    expression(list, "cmp", |it| {
        number(it, 1, KEY_REGISTER);
        number(it, 2, operator);
        it.nested(3, |data| data.bytes(1, value));
    });
}

fn look_up(list: &mut Request, key: &[Field], map: &str) {
    let mut register = KEY_REGISTER;
    for field in key {
        field.load(list, register);
        register += field.registers();
    }
    expression(list, "lookup", |it| {
        it.text(1, map);
        number(it, 2, KEY_REGISTER);
        number(it, 3, VALUE_REGISTER);
    });
}

fn immediate(list: &mut Request, register: u32, data: impl FnOnce(&mut Request)) {
    expression(list, "immediate", |it| {
        number(it, 1, register);
        it.nested(2, data);
    });
}

fn verdict(list: &mut Request, code: i32, chain: Option<&str>) {
    immediate(list, VERDICT_REGISTER, |data| {
        data.nested(2, |verdict| {
            number(verdict, 1, code.cast_unsigned());
            if let Some(chain) = chain {
                verdict.text(2, chain);
            }
        });
    });
}
