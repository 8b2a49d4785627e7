//! What is known of how evpulse runs here, or is meant to.

use evpulse_config::Config;
use evpulse_engine::XdpMode;

use super::report::Level;
use crate::schema::Status;

pub struct Installation {
    pub config: Option<Config>,
    /// Whether a daemon listens, even if it did not give its `status`.
    pub running: bool,
    pub status: Option<Status>,
}

impl Installation {
    pub fn xdp_mode(&self) -> XdpMode {
        let config = self.config.as_ref();
        config.map_or(XdpMode::Auto, |config| config.host.dataplane.xdp_mode)
    }

    /// How bad it is to have no XDP: `auto` takes replies at the monitor port instead.
    pub fn without_xdp(&self) -> Level {
        match self.xdp_mode() {
            XdpMode::Native | XdpMode::Generic => Level::Broken,
            XdpMode::Auto | XdpMode::Off => Level::Warning,
        }
    }
}
