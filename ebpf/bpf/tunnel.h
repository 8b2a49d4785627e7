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

/* Enough for a VLAN tag, IPv6 and an inner IPv6 header, and for the tunnel after any IPv4 options. */
#define HEADER_COPY_LEN 128

/* The start of a frame whose headers cannot be read in place. */
struct header_copy {
	__u8 bytes[HEADER_COPY_LEN];
} __attribute__((aligned(8)));

/* Where a frame's headers were found. */
struct headers {
	/* In the frame, or in the copy. */
	const struct tunnel *tunnel;
	/* That of the inner IP header. */
	__u64 inner_offset;
	/* How many bytes the copy has; zero if none was made. */
	__u64 copied;
};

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

/*
 * Finds the headers of what may be a VXLAN frame. False if it cannot be one.
 *
 * Only a frame's linear part can be read in place, and a driver may put some of the headers there,
 * or none: mlx5 leaves it empty at a jumbo MTU. They are then copied, all at once, since each copy
 * costs more than all else that is done for another's frame.
 */
static __always_inline bool find_tunnel(struct xdp_md *ctx, struct header_copy *copy,
					struct headers *headers)
{
	void *data = (void *)(long)ctx->data;
	void *end = (void *)(long)ctx->data_end;
	__u64 offset;

	if (__builtin_expect(data + MIN_FRAME <= end, true)) {
		offset = find_udp(data);
		if (!offset)
			return false;

		const struct tunnel *tunnel = data + offset;

		if ((void *)(tunnel + 1) <= end) {
			*headers = (struct headers){ tunnel, offset + sizeof(*tunnel), 0 };
			return tunnel->flags & VXLAN_HAS_VNI;
		}
	}

	__u64 len = bpf_xdp_get_buff_len(ctx);

	if (len < MIN_FRAME)
		return false;
	if (len > HEADER_COPY_LEN)
		len = HEADER_COPY_LEN;
	*copy = (struct header_copy){};
	if (bpf_xdp_load_bytes(ctx, 0, copy, len))
		return false;
	offset = find_udp(copy);
	if (!offset || offset + sizeof(struct tunnel) > len)
		return false;
	*headers = (struct headers){ (void *)copy + offset, offset + sizeof(struct tunnel), len };
	return headers->tunnel->flags & VXLAN_HAS_VNI;
}
