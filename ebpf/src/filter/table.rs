//! Writing to the filter's hash maps.

use aya::Pod;
use aya::maps::{HashMap, MapData, MapError};

use crate::error::{Error, Result};

pub type Table<K, V> = HashMap<MapData, K, V>;

/// Writes an entry and reads it back. `what` names it, and is called only on failure.
pub fn write<K: Pod, V: Pod + Eq>(
    table: &mut Table<K, V>,
    key: K,
    value: V,
    what: impl Fn() -> String,
) -> Result<()> {
    match table
        .insert(key, value, 0)
        .and_then(|()| table.get(&key, 0))
    {
        Ok(read) if read == value => Ok(()),
        Ok(_) | Err(MapError::KeyNotFound) => Err(Error::NotAcknowledged(what())),
        Err(error) => Err(Error::system(format!("give the filter {}", what()), &error)),
    }
}

/// Removes an entry, and says whether there was one.
pub fn remove<K: Pod, V: Pod>(table: &mut Table<K, V>, key: &K) -> Result<bool> {
    match table.remove(key) {
        Ok(()) => Ok(true),
        Err(MapError::SyscallError(failed))
            if failed.io_error.raw_os_error() == Some(libc::ENOENT) =>
        {
            Ok(false)
        }
        Err(error) => Err(Error::system("remove an entry from the filter", &error)),
    }
}
