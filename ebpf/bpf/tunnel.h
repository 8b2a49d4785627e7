/* The outer headers. Every frame on the NIC pays for this file, so it calls no helper. */
#pragma once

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

/*
 * Finds the headers of what may be a VXLAN frame, and the offset of the inner packet.
 * Outer fragments and IPv6 extension headers are left to the kernel.
 */
static __always_inline struct tunnel *find_tunnel(struct xdp_md *ctx, __u32 *inner_offset)
{
	void *data = (void *)(long)ctx->data;
	void *end = (void *)(long)ctx->data_end;
	__u64 offset = ETH_HLEN;

	/* The shortest VXLAN frame is longer than any outer header read below. */
	if (data + ETH_HLEN + sizeof(struct iphdr) + sizeof(struct tunnel) > end)
		return NULL;

	__be16 type = ((struct ethhdr *)data)->h_proto;

	if (type == bpf_htons(ETH_P_8021Q)) {
		type = *(__be16 *)(data + ETH_HLEN + 2);
		offset += VLAN_TAG_LEN;
	}

	if (type == bpf_htons(ETH_P_IP)) {
		struct iphdr *ip = data + offset;

		if (ip->protocol != IPPROTO_UDP || ip->frag_off & IPV4_FRAGMENT_BITS || ip->ihl < 5)
			return NULL;
		offset += ip->ihl * 4;
	} else if (type == bpf_htons(ETH_P_IPV6)) {
		struct ipv6hdr *ip = data + offset;

		if (ip->nexthdr != IPPROTO_UDP)
			return NULL;
		offset += sizeof(*ip);
	} else {
		return NULL;
	}

	struct tunnel *tunnel = data + offset;

	if ((void *)(tunnel + 1) > end || !(tunnel->flags & VXLAN_HAS_VNI))
		return NULL;
	*inner_offset = offset + sizeof(*tunnel);
	return tunnel;
}
