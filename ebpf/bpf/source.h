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

/* Reads `len` bytes of the inner IP header, from wherever that is cheapest. */
static __always_inline bool read_inner(struct xdp_md *ctx, const struct header_copy *copy,
				       const struct headers *headers, __u64 field, void *into, __u32 len)
{
	__u64 offset = headers->inner_offset + field;

	/* Otherwise clang may compare another register than the one that it adds. */
	asm volatile("" : "+r"(offset));

	const __u16 *in_place = (void *)(long)ctx->data + offset;

	if ((void *)in_place + len <= (void *)(long)ctx->data_end)
		__builtin_memcpy(into, in_place, len);
	else if (offset <= HEADER_COPY_LEN - len && offset + len <= headers->copied)
		__builtin_memcpy(into, (const __u16 *)(copy->bytes + offset), len);
	else
		return !bpf_xdp_load_bytes(ctx, offset, into, len);
	return true;
}

/* Puts the inner packet's destination in the key. False if the frame shows none. */
static __always_inline bool read_destination(struct xdp_md *ctx, const struct header_copy *copy,
					     const struct headers *headers, struct source_key *key)
{
	switch (headers->tunnel->inner.h_proto) {
	case bpf_htons(ETH_P_IP):
		key->ip_version = 4;
		return read_inner(ctx, copy, headers, offsetof(struct iphdr, daddr), key->address,
				  sizeof(struct in_addr));
	case bpf_htons(ETH_P_IPV6):
		key->ip_version = 6;
		return read_inner(ctx, copy, headers, offsetof(struct ipv6hdr, daddr), key->address,
				  sizeof(struct in6_addr));
	default:
		return false;
	}
}

/*
 * A bridged frame is known by its destination MAC. A routed one comes to this host's router MAC, as
 * all routed traffic does, and is known by its destination address.
 */
static __always_inline struct source *look_up(struct xdp_md *ctx, const struct header_copy *copy,
					      const struct headers *headers,
					      const struct globals *shared)
{
	const struct tunnel *tunnel = headers->tunnel;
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
	    !read_destination(ctx, copy, headers, &key) ||
	    !may_be_listed(shared, SOURCE_ADDRESSES, address_digest(vni, key.address)))
		return NULL;
	return bpf_map_lookup_elem(&sources, &key);
}

/* What the checks need of a frame that is for a source. */
struct arrival {
	struct globals *shared;
	struct ethhdr inner __attribute__((aligned(2)));
	__u32 inner_offset;
};

/*
 * Nothing that it gives points into the frame or its copy. So the checks can reuse the copy's stack,
 * and the verifier follows them once for both.
 */
static __always_inline struct source *find_source(struct xdp_md *ctx, struct arrival *arrival)
{
	struct header_copy copy;
	struct headers headers;

	if (!find_tunnel(ctx, &copy, &headers))
		return NULL;

	struct globals *shared = only_entry(&globals);
	struct source *source = shared ? look_up(ctx, &copy, &headers, shared) : NULL;

	if (source)
		*arrival = (struct arrival){ shared, headers.tunnel->inner, headers.inner_offset };
	return source;
}
