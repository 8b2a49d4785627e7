//! Announced addresses with real FRR, as clients on other hosts see them.

mod rig;

mod by_hand;
