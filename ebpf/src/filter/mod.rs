//! The XDP filter, and loading it.

mod attachments;
mod backends;
mod bucket;
mod buckets;
mod counters;
mod entries;
mod growing;
mod layout;
mod links;
mod pins;
mod resets;
mod router_sets;
mod shared;
mod sources;
mod syscall;
mod table;

use std::collections::BTreeMap;
use std::io;
use std::os::fd::{AsFd, OwnedFd};
use std::path::Path;
use std::sync::Arc;

use aya::maps::{Map, MapData, MapError};
use aya::programs::Xdp;

pub use self::attachments::{Attachments, PinnedLinks};
use self::backends::Backends;
pub use self::backends::MAX_BACKENDS;
pub use self::counters::{Counters, DropReason, Rejected};
pub use self::entries::Entries;
pub use self::layout::MAX_SOURCES;
pub use self::links::AttachMode;
use self::links::Links;
pub use self::pins::pin_dir;
pub use self::resets::Resets;
use self::router_sets::RouterSets;
pub use self::shared::Intake;
use self::shared::Shared;
use self::sources::Sources;
use crate::error::{Context, Error, Result};
use crate::process::{missing_capabilities, release_free_memory};

const LOAD: &str = "load the XDP filter";

/// One program and its maps, for all NICs. Its parts can be used on different threads.
pub struct Filter {
    pub attachments: Attachments,
    pub entries: Entries,
    pub resets: Resets,
}

impl Filter {
    /// The compiled program, as an ELF object.
    pub const OBJECT: &[u8] = aya::include_bytes_aligned!(concat!(env!("OUT_DIR"), "/filter.o"));

    /// Loads the filter, attached to nothing. If `pin_dir` is on a writable bpffs, links are
    /// pinned there, and those that an earlier run left are adopted.
    pub fn load(pin_dir: Option<&Path>) -> Result<Self> {
        let missing = missing_capabilities(true);
        if !missing.is_empty() {
            let action = LOAD.to_owned();
            return Err(Error::Capability { action, missing });
        }
        let kernel = "Linux 5.18 or later with CONFIG_BPF_SYSCALL and CONFIG_XDP_SOCKETS";
        let too_old = &[libc::ENOSYS, libc::EINVAL];
        let mut object = aya::Ebpf::load(Self::OBJECT).needing(LOAD, kernel, too_old)?;
        // aya has read all the kernel's type information, many megabytes, and dropped it again.
        release_free_memory();
        let program = object.program_mut("evpulse");
        let program: &mut Xdp = in_object(program)?.try_into().doing(LOAD)?;
        program.load().needing(LOAD, kernel, too_old)?;
        let program = program.fd().doing(LOAD)?.as_fd().try_clone_to_owned();
        let map = |name: &str| match object.take_map(name)? {
            Map::Array(map)
            | Map::ArrayOfMaps(map)
            | Map::HashMap(map)
            | Map::RingBuf(map)
            | Map::XskMap(map) => map.fd().as_fd().try_clone_to_owned().ok(),
            _ => None,
        };
        Self::from_loaded(program.doing(LOAD)?, map, pin_dir)
    }

    /// Takes charge of an `OBJECT` that any loader has loaded. `map` finds a map by its name.
    pub fn from_loaded(
        program: OwnedFd,
        mut map: impl FnMut(&str) -> Option<OwnedFd>,
        pin_dir: Option<&Path>,
    ) -> Result<Self> {
        fn typed<T: TryFrom<Map, Error = MapError>>(map: MapData) -> Result<T> {
            Map::from_map_data(map).and_then(T::try_from).doing(LOAD)
        }
        let mut map = |name| MapData::from_fd(in_object(map(name))?).doing(LOAD);
        let shared = Arc::new(Shared::map(&map("globals")?, &map("states")?)?);
        let router_sets = RouterSets::new(typed(map("router_sets")?)?)?;
        let resets = Resets::new(typed(map("reset_replies")?)?, Arc::clone(&shared));
        let entries = Entries {
            installed: BTreeMap::new(),
            sources: Sources::new(typed(map("sources")?)?, Arc::clone(&shared)),
            backends: Backends::new(
                typed(map("backends")?)?,
                typed(map("overflow")?)?,
                router_sets,
            )?,
            shared,
            retired: Counters::default(),
        };
        let attachments = Attachments {
            program,
            attached: BTreeMap::new(),
            nics: typed(map("nics")?)?,
            sockets: typed(map("sockets")?)?,
            long_sockets: typed(map("long_sockets")?)?,
            // Last, so that a failure above leaves an earlier run's links as they are.
            links: Links::adopt(pin_dir)?,
        };
        Ok(Self {
            attachments,
            entries,
            resets,
        })
    }
}

fn in_object<T>(part: Option<T>) -> Result<T> {
    part.ok_or_else(|| io::Error::other("a program or map of its object cannot be opened"))
        .doing(LOAD)
}
