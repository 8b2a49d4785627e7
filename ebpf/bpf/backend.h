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

static __always_inline __u64 mix_hash(__u64 hash, __u64 word)
{
	return (hash ^ word) * 0x9e3779b97f4a7c15;
}

/* src/filter/buckets.rs works out the same hash, tag and bucket. */
static __always_inline __u64 hash_backend(const struct backend_key *key)
{
	__u64 hash = 0;

#pragma unroll
	for (int word = 0; word < 4; word++)
		hash = mix_hash(hash, key->address[word]);
	hash = mix_hash(hash, key->source);
	hash = mix_hash(hash, (__u32)key->port << 16 | key->ip_version);
	return mix_hash(hash, hash >> 32);
}

static __always_inline bool is_same_backend(const struct backend_key *a, const struct backend_key *b)
{
	return !((a->address[0] ^ b->address[0]) | (a->address[1] ^ b->address[1]) |
		 (a->address[2] ^ b->address[2]) | (a->address[3] ^ b->address[3]) |
		 (a->source ^ b->source) | (a->port ^ b->port) | (a->ip_version ^ b->ip_version));
}

static __always_inline struct backend *find_in_bucket(const struct backend_key *key)
{
	void *array = only_entry(&backends);
	__u32 *count = array ? only_entry(array) : NULL;

	if (!count)
		return NULL;

	__u64 hash = hash_backend(key);
	__u32 index = 1 + ((hash >> 32) * *count >> 32);
	__u8 tag = hash >> 24 | 1;
	struct backend_bucket *bucket = bpf_map_lookup_elem(array, &index);

	if (!bucket)
		return NULL;
#pragma nounroll
	for (__u64 place = 0; place < BUCKET_SLOTS; place++) {
		struct backend_slot *slot = &bucket->slots[place];

		if (bucket->tags[place] == tag && is_same_backend(&slot->key, key))
			return &slot->backend;
	}
	return NULL;
}

static __always_inline enum finding check_backend(const struct backend_key *key, const __u8 *mac,
						  const struct source *source)
{
	struct backend *backend = find_in_bucket(key);

	if (!backend) {
		void *table = only_entry(&overflow);

		backend = table ? bpf_map_lookup_elem(table, key) : NULL;
	}
	if (!backend)
		return UNKNOWN_BACKEND;
	return is_expected_sender(backend, mac, source) ? VALID : BAD_BACKEND_MAC;
}
