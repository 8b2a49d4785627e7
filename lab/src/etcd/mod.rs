//! etcd in the lab.
