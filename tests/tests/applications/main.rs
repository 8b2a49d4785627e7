//! Checks that carry data, against real servers: nginx, grpcio, dnsmasq and Redis.

mod dns;
mod expect;
mod grpc;
mod guide;
mod http;
mod lists;
mod overload;
mod paths;
mod politeness;
mod rig;
mod scripted;
mod tls;
mod traffic;
mod untrusted;
