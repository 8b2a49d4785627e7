//! Bounds-checked reading of attributes. What is malformed reads as absent.

use std::net::IpAddr;

use evpulse_engine::Mac;
use netlink_packet_core::NlasIterator;

#[derive(Clone, Copy, Default)]
pub(super) struct Bytes<'a>(pub &'a [u8]);

impl<'a> Bytes<'a> {
    pub fn skip(self, count: usize) -> Self {
        Self(self.0.get(count..).unwrap_or_default())
    }

    pub fn attributes(self) -> impl Iterator<Item = (u16, Bytes<'a>)> {
        NlasIterator::new(self.0).map_while(|attribute| {
            let attribute = attribute.ok()?;
            let (kind, length) = (attribute.kind(), usize::from(attribute.length()));
            Some((kind, Bytes(attribute.into_inner().get(4..length)?)))
        })
    }

    pub fn get(self, wanted: u16) -> Option<Self> {
        self.attributes()
            .find_map(|(kind, value)| (kind == wanted).then_some(value))
    }

    pub fn u8(self) -> Option<u8> {
        self.0.first().copied()
    }

    pub fn u16(self) -> Option<u16> {
        self.0.first_chunk().copied().map(u16::from_ne_bytes)
    }

    pub fn u32(self) -> Option<u32> {
        self.0.first_chunk().copied().map(u32::from_ne_bytes)
    }

    pub fn mac(self) -> Option<Mac> {
        self.0.try_into().ok().map(Mac)
    }

    pub fn ip(self) -> Option<IpAddr> {
        let v4 = <[u8; 4]>::try_from(self.0).map(IpAddr::from);
        v4.or_else(|_| <[u8; 16]>::try_from(self.0).map(IpAddr::from))
            .ok()
    }

    pub fn text(self) -> String {
        String::from_utf8_lossy(self.0.strip_suffix(&[0]).unwrap_or(self.0)).into_owned()
    }
}
