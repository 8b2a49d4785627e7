//! Measures by how much a tenant's intervals are stretched.

/// Less than this is the noise of a busy host.
const LEAST_STRETCH: f32 = 1.1;
/// A tenant is behind after this many stretched periods in a row. One pause is no overload.
const LEAST_PERIODS: u8 = 3;

#[derive(Default)]
pub struct StretchMeter {
    /// The regular probes of this period, and the sum of their delays, in intervals.
    probes: u32,
    delays: f32,
    stretched_periods: u8,
    last: f32,
}

impl StretchMeter {
    pub fn count(&mut self, delay: Option<f32>) {
        self.probes = self.probes.saturating_add(1);
        self.delays += delay.unwrap_or(0.0);
    }

    /// A period in which probes were `waiting` and none left changes nothing.
    pub fn end_period(&mut self, waiting: bool) {
        if self.probes == 0 && waiting {
            return;
        }
        self.last = 1.0 + self.delays / self.probes.max(1) as f32;
        (self.probes, self.delays) = (0, 0.0);
        self.stretched_periods = match self.last >= LEAST_STRETCH {
            true => self.stretched_periods.saturating_add(1),
            false => 0,
        };
    }

    /// The time between two checks over the configured interval, if the tenant is behind.
    pub fn stretch(&self) -> Option<f32> {
        (self.stretched_periods >= LEAST_PERIODS).then_some(self.last)
    }
}
