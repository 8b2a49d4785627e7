//! Octavia in the lab.
