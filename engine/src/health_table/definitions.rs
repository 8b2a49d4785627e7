//! The definitions of monitors. Many monitors have the same one, so each is kept once.

use std::ops::Index;
use std::sync::Arc;

use crate::tables::{Arena, id};
use crate::{Check, Map, SendMode};

id!(pub(super) DefinitionId);

/// What makes two monitors of one backend the same.
#[derive(Clone, PartialEq, Eq, Hash)]
pub(super) struct Definition {
    /// Its `port` is always `None`: the monitor has the port.
    pub check: Arc<Check>,
    pub send: SendMode,
    /// Whether pools may share it. One that `evpulse probe` asked for is not shared.
    pub shared: bool,
}

struct CountedDefinition {
    definition: Definition,
    uses: u32,
}

/// Equal definitions have the same id. Each use must be released.
#[derive(Default)]
pub(super) struct Definitions {
    entries: Arena<DefinitionId, CountedDefinition>,
    ids: Map<Definition, DefinitionId>,
}

impl Definitions {
    pub fn acquire(&mut self, definition: Definition) -> DefinitionId {
        let id = *self.ids.entry(definition).or_insert_with_key(|definition| {
            let definition = definition.clone();
            (self.entries).insert(CountedDefinition {
                definition,
                uses: 0,
            })
        });
        self.acquire_again(id);
        id
    }

    pub fn acquire_again(&mut self, id: DefinitionId) {
        self.entries[id].uses += 1;
    }

    pub fn release(&mut self, id: DefinitionId) {
        self.entries[id].uses -= 1;
        if self.entries[id].uses == 0 {
            self.ids.remove(&self.entries.remove(id).definition);
        }
    }
}

impl Index<DefinitionId> for Definitions {
    type Output = Definition;

    fn index(&self, id: DefinitionId) -> &Definition {
        &self.entries[id].definition
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_definition_is_kept_once_until_its_last_use_ends() {
        let definition = |send| Definition {
            check: Arc::default(),
            send,
            shared: true,
        };
        let mut definitions = Definitions::default();
        let sends = [SendMode::Port, SendMode::Direct, SendMode::Port];
        let [port, direct, again] = sends.map(|send| definitions.acquire(definition(send)));
        assert!(port == again && port != direct);
        definitions.release(port);
        definitions.release(direct);
        assert_eq!(definitions[again].send, SendMode::Port);
        definitions.release(again);
        assert_eq!((definitions.entries.len(), definitions.ids.len()), (0, 0));
    }
}
