//! Classic BPF programs that keep the frames which match one of some rules.

use evpulse_engine::Mac;
use libc::{BPF_ABS, BPF_H, BPF_JEQ, BPF_JMP, BPF_LD, BPF_RET, BPF_W, sock_filter};

/// A field that must match, as width, offset and value.
pub type Field = (u32, u32, u32);

pub fn mac_at(offset: u32, Mac([a, b, c, d, e, f]): Mac) -> [Field; 2] {
    [
        (BPF_W, offset, u32::from_be_bytes([a, b, c, d])),
        (BPF_H, offset + 4, u32::from_be_bytes([0, 0, e, f])),
    ]
}

/// Keeps the frames that match one of `rules` and none of `exceptions`, which are tried first.
///
/// A field beyond a frame's end drops it, so rules that read further must come later.
pub fn any_of(rules: &[&[Field]], exceptions: &[&[Field]]) -> Vec<sock_filter> {
    let instruction = |code: u32, k, jt, jf| {
        let code = code as u16;
        sock_filter { code, jt, jf, k }
    };
    let mut program = Vec::new();
    let dropped = exceptions.iter().map(|rule| (rule, 0));
    for (rule, bytes_kept) in dropped.chain(rules.iter().map(|rule| (rule, u32::MAX))) {
        for (done, &(width, offset, value)) in rule.iter().enumerate() {
            let to_next_rule = (2 * (rule.len() - done) - 1) as u8;
            program.push(instruction(BPF_LD | width | BPF_ABS, offset, 0, 0));
            program.push(instruction(BPF_JMP | BPF_JEQ, value, 0, to_next_rule));
        }
        program.push(instruction(BPF_RET, bytes_kept, 0, 0));
    }
    program.push(instruction(BPF_RET, 0, 0, 0));
    program
}
