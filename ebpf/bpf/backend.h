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
					       bool routed)
{
	switch (backend->sender) {
	case ANY_SENDER:
		return true;
	case STATION:
		return !routed && is_same_mac(backend->mac, mac);
	case ROUTER:
		return routed && is_same_mac(backend->mac, mac);
	default:
		return routed && is_in_router_set(backend->mac, mac);
	}
}

static __always_inline __u64 mix_hash(__u64 hash, __u64 word)
{
	return (hash ^ word) * 0x9e3779b97f4a7c15;
}

/* src/filter/bucket.rs works out the same hash, tag and bucket. */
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

/* For a slot that has the key's tag, and so its IP version. */
static __always_inline bool is_in_slot(const struct backend_key *key,
				       const struct backend_bucket *bucket, __u64 place)
{
	const union backend_slot *slot = &bucket->slots[place];
	const __be32 *rest = bucket->slots[place | 1].rest_of_address, *address = key->address;

	if ((slot->address ^ address[0]) | (slot->source ^ key->source) | (slot->port ^ key->port))
		return false;
	return key->ip_version == 4 ||
	       !((rest[0] ^ address[1]) | (rest[1] ^ address[2]) | (rest[2] ^ address[3]));
}

static __always_inline struct backend *find_in_bucket(const struct backend_key *key)
{
	void *array = only_entry(&backends);
	__u32 *count = array ? only_entry(array) : NULL;

	if (!count)
		return NULL;

	__u64 hash = hash_backend(key);
	__u32 index = 1 + ((hash >> 32) * *count >> 32);
	__u8 tag = (hash >> 24 & 0xfc) | key->ip_version / 2;
	struct backend_bucket *bucket = bpf_map_lookup_elem(array, &index);

	if (!bucket)
		return NULL;
#pragma nounroll
	for (__u64 place = 0; place < BUCKET_SLOTS; place++) {
		if (bucket->tags[place] == tag && is_in_slot(key, bucket, place))
			return &bucket->slots[place].backend;
	}
	return NULL;
}

/*
 * Gives a finding for a packet that came in this Ethernet frame. It is not static, so that its stack
 * is not added to that of its caller's other calls.
 */
__noinline int check_backend(const struct backend_key *key, const struct ethhdr *frame, bool routed)
{
	if (!key || !frame)
		return UNKNOWN_BACKEND;

	struct backend *backend = find_in_bucket(key);

	if (!backend) {
		void *table = only_entry(&overflow);
		/* Linux 6.1 takes no argument of a function as a key. */
		struct backend_key copy = *key;

		backend = table ? bpf_map_lookup_elem(table, &copy) : NULL;
	}
	if (!backend)
		return UNKNOWN_BACKEND;
	return is_expected_sender(backend, frame->h_source, routed) ? VALID : BAD_BACKEND_MAC;
}
