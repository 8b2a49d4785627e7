/* Whether a packet comes from a backend that its source checks. */
#pragma once

#include <stdbool.h>

#include "maps.h"

static __always_inline bool is_same_mac(const __u8 *one, const __u8 *other)
{
	const __u16 *a = (const __u16 *)one, *b = (const __u16 *)other;

	return !((a[0] ^ b[0]) | (a[1] ^ b[1]) | (a[2] ^ b[2]));
}

static __always_inline bool is_in_router_set(const __u8 *set, const __u8 *mac)
{
	void *table = only_entry(&router_sets);
	struct router_key key;

	__builtin_memcpy(key.set, set, sizeof(key.set));
	__builtin_memcpy(key.mac, mac, sizeof(key.mac));
	return table && bpf_map_lookup_elem(table, &key);
}

static __always_inline bool is_expected_sender(const struct backend *backend, const __u8 *mac,
					       const struct source *source)
{
	switch (backend->sender) {
	case ANY_SENDER:
		return true;
	case STATION:
		return !source->routed && is_same_mac(backend->mac, mac);
	case ROUTER:
		return source->routed && is_same_mac(backend->mac, mac);
	default:
		return source->routed && is_in_router_set(backend->mac, mac);
	}
}

static __always_inline enum finding check_backend(const struct backend_key *key, const __u8 *mac,
						  const struct source *source)
{
	void *table = only_entry(&backends);
	struct backend *backend = table ? bpf_map_lookup_elem(table, key) : NULL;

	if (!backend)
		return UNKNOWN_BACKEND;
	return is_expected_sender(backend, mac, source) ? VALID : BAD_BACKEND_MAC;
}
