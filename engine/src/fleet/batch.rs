//! The transactions of one request to etcd, within its limits on their number and size.

use super::record::{EncodedLength, Key, MAX_OPERATIONS, MAX_REQUEST_BYTES, Transaction};
use crate::{Map, Time};

pub struct Batch {
    pub transactions: Vec<Transaction>,
    encoded_length: EncodedLength,
    bytes: usize,
    pub full: bool,
}

impl Batch {
    pub fn new(encoded_length: EncodedLength) -> Self {
        Self {
            transactions: Vec::new(),
            encoded_length,
            bytes: 0,
            full: false,
        }
    }

    pub fn add(&mut self, transaction: Transaction, in_flight: &mut Map<Key, Time>, now: Time) {
        if transaction.iter().any(|it| in_flight.contains_key(&it.key)) {
            return;
        }
        let records = transaction
            .iter()
            .filter_map(|it| Some((&it.key, it.record.as_ref()?)));
        self.bytes += records
            .map(|(key, it)| (self.encoded_length)(key, it))
            .sum::<usize>();
        self.full |= self.transactions.len() == MAX_OPERATIONS;
        self.full |= self.bytes > MAX_REQUEST_BYTES && !self.transactions.is_empty();
        if !self.full {
            in_flight.extend(transaction.iter().map(|it| (it.key.clone(), now)));
            self.transactions.push(transaction);
        }
    }
}
