//! End-to-end scenarios for evpulse.
