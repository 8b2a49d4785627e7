/* The outer headers. Every frame on the NIC pays for this file, so it reads them in place if it can. */
#pragma once

#include <stdbool.h>

#include <linux/bpf.h>
#include <linux/if_ether.h>
#include <linux/in.h>
#include <linux/ip.h>
#include <linux/ipv6.h>
#include <linux/udp.h>

#include <bpf/bpf_endian.h>
#include <bpf/bpf_helpers.h>

#define VLAN_TAG_LEN 4
/* "More fragments" and the fragment offset. */
#define IPV4_FRAGMENT_BITS bpf_htons(0x3fff)
/* RFC 7348 section 5. */
#define VXLAN_HAS_VNI 0x08

/* What lies between the outer and the inner IP header. */
struct tunnel {
	struct udphdr udp;
	__u8 flags;
	__u8 reserved[3];
	__be32 vni;
	struct ethhdr inner;
} __attribute__((packed, aligned(2)));

/* The shortest frame that shows an inner IP header. No shorter one can be ours. */
#define MIN_FRAME (ETH_HLEN + 2 * sizeof(struct iphdr) + sizeof(struct tunnel))

/* Room for headers that cannot be read in place. */
union header_copy {
	__u8 frame_start[MIN_FRAME];
	struct tunnel tunnel;
} __attribute__((aligned(8)));

/*
 * The offset of the UDP header, from a frame's first MIN_FRAME bytes; zero if it has none.
 * Outer fragments and IPv6 extension headers are left to the kernel.
 */
static __always_inline __u64 find_udp(const void *start)
{
	__be16 type = ((const struct ethhdr *)start)->h_proto;
	__u64 offset = ETH_HLEN;

	if (type == bpf_htons(ETH_P_8021Q)) {
		type = *(const __be16 *)(start + ETH_HLEN + 2);
		offset += VLAN_TAG_LEN;
	}

	if (type == bpf_htons(ETH_P_IP)) {
		const struct iphdr *ip = start + offset;

		if (ip->protocol != IPPROTO_UDP || ip->frag_off & IPV4_FRAGMENT_BITS || ip->ihl < 5)
			return 0;
		return offset + ip->ihl * 4;
	}
	if (type == bpf_htons(ETH_P_IPV6)) {
		const struct ipv6hdr *ip = start + offset;

		return ip->nexthdr == IPPROTO_UDP ? offset + sizeof(*ip) : 0;
	}
	return 0;
}

static __always_inline struct tunnel *load_tunnel(struct xdp_md *ctx, __u32 offset,
						  union header_copy *copy)
{
	return bpf_xdp_load_bytes(ctx, offset, copy, sizeof(copy->tunnel)) ? NULL : &copy->tunnel;
}

/*
 * Finds the headers of what may be a VXLAN frame, and the offset of the inner packet.
 *
 * Only a frame's linear part can be read in place, and a driver may put some of the headers there,
 * or none: mlx5 leaves it empty at a jumbo MTU. The headers are then read into `copy`.
 */
static __always_inline struct tunnel *find_tunnel(struct xdp_md *ctx, union header_copy *copy,
						  __u32 *inner_offset)
{
	void *data = (void *)(long)ctx->data;
	void *end = (void *)(long)ctx->data_end;
	struct tunnel *tunnel;
	__u64 offset;

	if (__builtin_expect(data + MIN_FRAME <= end, true)) {
		offset = find_udp(data);
		if (!offset)
			return NULL;
		tunnel = data + offset;
		if ((void *)(tunnel + 1) > end)
			tunnel = load_tunnel(ctx, offset, copy);
	} else {
		if (bpf_xdp_load_bytes(ctx, 0, copy->frame_start, MIN_FRAME))
			return NULL;
		offset = find_udp(copy->frame_start);
		if (!offset)
			return NULL;
		/* Otherwise clang may compare another register than the one that it adds. */
		asm volatile("" : "+r"(offset));
		if (offset > MIN_FRAME - sizeof(*tunnel))
			tunnel = load_tunnel(ctx, offset, copy);
		else
			tunnel = (void *)copy->frame_start + offset;
	}
	*inner_offset = offset + sizeof(*tunnel);
	return tunnel && tunnel->flags & VXLAN_HAS_VNI ? tunnel : NULL;
}
