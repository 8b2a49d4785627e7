/* ARP and neighbour discovery for a source, on a host whose kernel does not unwrap them. */
#pragma once

#include "packet.h"

#define NEIGHBOUR_SOLICITATION 135
#define NEIGHBOUR_ADVERTISEMENT 136

struct arp {
	__u8 up_to_target[24];
	__be32 target;
};

struct neighbour_message {
	struct ipv6hdr ip;
	__u8 type;
	__u8 rest[7];
	__be32 target[4];
};

/* Of what goes to a group, only questions about the source are taken: the rest is everyone's. */
static __always_inline bool is_discovery(struct xdp_md *ctx, __be16 type, __u32 offset, bool to_group,
					 const struct source *source)
{
	if (bpf_xdp_get_buff_len(ctx) > MAX_FRAME)
		return false;
	if (type == bpf_htons(ETH_P_ARP)) {
		struct arp arp;

		if (bpf_xdp_load_bytes(ctx, offset, &arp, sizeof(arp)))
			return false;
		return !to_group || (source->ipv4 && arp.target == source->ipv4);
	}

	struct neighbour_message message;
	__be32 differs = 0;

	if (type != bpf_htons(ETH_P_IPV6) ||
	    bpf_xdp_load_bytes(ctx, offset, &message, sizeof(message)) ||
	    message.ip.nexthdr != IPPROTO_ICMPV6 ||
	    (message.type != NEIGHBOUR_SOLICITATION && message.type != NEIGHBOUR_ADVERTISEMENT))
		return false;
#pragma clang loop unroll(full)
	for (int i = 0; i < 4; i++)
		differs |= message.target[i] ^ source->ipv6[i];
	return !to_group || !differs;
}
