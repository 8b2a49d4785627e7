/* Whether a packet comes from a backend that its source checks. */
#pragma once

#include "maps.h"

static __always_inline enum finding check_backend(const struct backend_key *key, const __u8 *mac)
{
	void *table = only_entry(&backends);
	struct backend *backend = table ? bpf_map_lookup_elem(table, key) : NULL;
	__u8 differs = 0, named = 0;

	if (!backend)
		return UNKNOWN_BACKEND;
#pragma clang loop unroll(full)
	for (int i = 0; i < ETH_ALEN; i++) {
		differs |= backend->mac[i] ^ mac[i];
		named |= backend->mac[i];
	}
	return differs && named ? BAD_BACKEND_MAC : VALID;
}
