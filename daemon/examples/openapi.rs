//! Prints docs/openapi.json.

fn main() {
    print!("{}", evpulse::api::openapi());
}
