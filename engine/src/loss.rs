//! The share of a session's recent probes that had no answer.

/// Once this many probes are counted, each new one has this part of the weight.
const WINDOW: u8 = 100;

/// A moving average, which is the plain mean until [`WINDOW`] probes are counted.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Loss {
    /// Out of `u16::MAX`. It is kept as bytes so that it needs no padding in an outcome.
    share: [u8; 2],
    probes: u8,
}

impl Loss {
    pub fn record(&mut self, answered: bool) {
        self.probes = (self.probes + 1).min(WINDOW);
        let (share, weight) = (u16::from_ne_bytes(self.share), u16::from(self.probes));
        let share = match answered {
            true => share - share.div_ceil(weight),
            false => share + (u16::MAX - share).div_ceil(weight),
        };
        self.share = share.to_ne_bytes();
    }

    /// From 0 to 1, to three places; `None` before the first probe is counted.
    pub fn ratio(self) -> Option<f64> {
        let ratio = f64::from(u16::from_ne_bytes(self.share)) / f64::from(u16::MAX);
        (self.probes > 0).then(|| (ratio * 1000.0).round() / 1000.0)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn it_starts_as_the_mean_and_reaches_both_ends() {
        let mut loss = Loss::default();
        assert_eq!(loss.ratio(), None);
        (0..4).for_each(|nth| loss.record(nth != 1));
        assert_eq!(loss.ratio(), Some(0.25));
        for (answered, ratio) in [(false, 1.0), (true, 0.0)] {
            (0..1000).for_each(|_| loss.record(answered));
            assert_eq!(loss.ratio(), Some(ratio));
        }
    }
}
