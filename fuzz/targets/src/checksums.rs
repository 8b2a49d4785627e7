//! Makes a changed frame's checksums right again, so that the change gets past them.

/// Mends the IPv4 header's checksum and the transport's, as far as an Ethernet frame has them.
pub fn mend(frame: &mut [u8]) -> Option<()> {
    let (ethernet, ip) = frame.split_first_chunk_mut::<14>()?;
    let word = |ip: &[u8], at| {
        Some(usize::from(u16::from_be_bytes(
            *ip.get(at..)?.first_chunk()?,
        )))
    };
    let (addresses, mut protocol, mut start, end) = match ethernet[12..] {
        [0x08, 0x00] => {
            let length = usize::from(ip.first()? & 0x0f) * 4;
            seal(ip.get_mut(..length)?, 10, 0)?;
            (12..20, *ip.get(9)?, length, word(ip, 2)?)
        }
        [0x86, 0xdd] => (8..40, *ip.get(6)?, 40, 40 + word(ip, 4)?),
        _ => return None,
    };
    while addresses.end == 40 && matches!(protocol, 0 | 43 | 44 | 60) {
        let &[next, units] = ip.get(start..)?.first_chunk()?;
        (protocol, start) = (next, start + 8 * (usize::from(units) + 1));
    }
    let pseudo = sum(ip.get(addresses)?) + u32::from(protocol) + end.checked_sub(start)? as u32;
    let (field, pseudo) = match protocol {
        1 => (2, 0),
        6 => (16, pseudo),
        17 => (6, pseudo),
        58 => (2, pseudo),
        _ => return None,
    };
    seal(ip.get_mut(start..end)?, field, pseudo)
}

fn seal(bytes: &mut [u8], field: usize, pseudo: u32) -> Option<()> {
    bytes.get_mut(field..field + 2)?.fill(0);
    let folded = (pseudo + sum(bytes)) % 0xffff;
    let checksum = (0xffff - folded) as u16;
    bytes[field..field + 2].copy_from_slice(&checksum.to_be_bytes());
    Some(())
}

fn sum(bytes: &[u8]) -> u32 {
    let bytes = bytes.iter().zip([8, 0].into_iter().cycle());
    bytes.map(|(&byte, shift)| u32::from(byte) << shift).sum()
}
