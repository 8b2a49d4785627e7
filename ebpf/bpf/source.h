/* The source that a frame is for, if any. Every VXLAN frame on the NIC pays for this file. */
#pragma once

#include "maps.h"
#include "tunnel.h"

/* 2^64 divided by the golden ratio. The top bits of a product depend on all of the other factor. */
#define DIGEST_FACTOR 0x9e3779b97f4a7c15ULL

/* src/filter/sources.rs computes the same digests. */
static __always_inline __u64 mix(__u64 digest, __u32 word)
{
	return (digest ^ word) * DIGEST_FACTOR;
}

static __always_inline __u16 mac_digest(__u32 vni, const __u8 *mac)
{
	const __u16 *halves = (const __u16 *)mac;

	return mix(mix((__u64)vni << 32, halves[0]), (__u32)halves[1] << 16 | halves[2]) >> 48;
}

static __always_inline __u16 address_digest(__u32 vni, const __be32 *words)
{
	return mix(mix(mix(mix((__u64)vni << 32, words[0]), words[1]), words[2]), words[3]) >> 48;
}

static __always_inline bool may_be_listed(const struct globals *shared, enum bitmap bitmap,
					  __u16 digest)
{
	return shared->bitmaps[bitmap][digest / 64] >> digest % 64 & 1;
}

/* Reads `len` bytes, in place if the frame's linear part has them. */
static __always_inline bool load_address(struct xdp_md *ctx, __u64 offset, __be32 *words, __u32 len)
{
	__be32 *start = (void *)(long)ctx->data + offset;

	if ((void *)start + len > (void *)(long)ctx->data_end)
		return !bpf_xdp_load_bytes(ctx, offset, words, len);
	__builtin_memcpy(words, start, len);
	return true;
}

/* Puts the inner packet's destination in the key. False if the frame shows none. */
static __always_inline bool read_destination(struct xdp_md *ctx, __be16 type, __u32 inner_offset,
					     struct source_key *key)
{
	if (type == bpf_htons(ETH_P_IP)) {
		key->ip_version = 4;
		return load_address(ctx, inner_offset + offsetof(struct iphdr, daddr), key->address,
				    sizeof(struct in_addr));
	}
	key->ip_version = 6;
	return type == bpf_htons(ETH_P_IPV6) &&
	       load_address(ctx, inner_offset + offsetof(struct ipv6hdr, daddr), key->address,
			    sizeof(struct in6_addr));
}

/*
 * A bridged frame is known by its destination MAC. A routed one comes to this host's router MAC, as
 * all routed traffic does, and is known by its destination address.
 */
static __always_inline struct source *find_source(struct xdp_md *ctx, const struct tunnel *tunnel,
						  __u32 inner_offset, const struct globals *shared)
{
	__u32 vni = bpf_ntohl(tunnel->vni) >> 8;
	__u16 digest = mac_digest(vni, tunnel->inner.h_dest);
	struct source_key key = { .vni = vni, .udp_port = tunnel->udp.dest };

	__builtin_memcpy(key.mac, tunnel->inner.h_dest, ETH_ALEN);
	if (may_be_listed(shared, SOURCE_MACS, digest)) {
		struct source *source = bpf_map_lookup_elem(&sources, &key);

		if (source)
			return source;
	}
	if (!may_be_listed(shared, ROUTER_MACS, digest) ||
	    !read_destination(ctx, tunnel->inner.h_proto, inner_offset, &key) ||
	    !may_be_listed(shared, SOURCE_ADDRESSES, address_digest(vni, key.address)))
		return NULL;
	return bpf_map_lookup_elem(&sources, &key);
}
