//! The prober and the check thread together in virtual time, against servers on a network that
//! loses, reorders and duplicates frames. `SEEDS=1000` searches further.

mod faults;
mod life;
mod limits;
mod server;
mod world;
