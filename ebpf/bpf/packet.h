/* The inner IP packet of a frame for a source, read into one form for both families. */
#pragma once

#include <stdbool.h>

#include "checksum.h"
#include "tunnel.h"

#define MAX_EXTENSION_HEADERS 4

struct packet {
	struct backend_key from;
	__be32 to[4];
	/* Offsets in the frame. The last two are what the headers claim. */
	__u32 start;
	__u32 transport;
	__u32 end;
	__u8 protocol;
	bool fragment;
	bool malformed;
	/* It is a datagram, or a segment that follows a handshake. */
	bool is_data;
	bool is_syn_ack;
};

static __always_inline bool read_ipv4(struct xdp_md *ctx, struct packet *packet)
{
	struct iphdr ip;

	if (bpf_xdp_load_bytes(ctx, packet->start, &ip, sizeof(ip)))
		return false;
	packet->from.ip_version = 4;
	packet->from.address[0] = ip.saddr;
	packet->to[0] = ip.daddr;
	packet->transport = packet->start + ip.ihl * 4;
	packet->end = packet->start + bpf_ntohs(ip.tot_len);
	packet->protocol = ip.protocol;
	packet->fragment = ip.frag_off & IPV4_FRAGMENT_BITS;
	packet->malformed = ip.version != 4 || ip.ihl < 5;
	return true;
}

static __always_inline bool read_ipv6(struct xdp_md *ctx, struct packet *packet)
{
	struct ipv6hdr ip;

	if (bpf_xdp_load_bytes(ctx, packet->start, &ip, sizeof(ip)))
		return false;
	packet->from.ip_version = 6;
	__builtin_memcpy(packet->from.address, &ip.saddr, sizeof(ip.saddr));
	__builtin_memcpy(packet->to, &ip.daddr, sizeof(ip.daddr));
	packet->transport = packet->start + sizeof(ip);
	packet->end = packet->transport + bpf_ntohs(ip.payload_len);
	packet->protocol = ip.nexthdr;
	packet->malformed = ip.version != 6;

	/* RFC 8200 section 4. What follows a fragment header need not be a header. */
	for (int i = 0; i < MAX_EXTENSION_HEADERS && !packet->fragment; i++) {
		struct ipv6_opt_hdr extension;

		if (packet->protocol == IPPROTO_FRAGMENT)
			packet->fragment = true;
		else if (packet->protocol != IPPROTO_HOPOPTS && packet->protocol != IPPROTO_ROUTING &&
			 packet->protocol != IPPROTO_DSTOPTS)
			break;
		if (bpf_xdp_load_bytes(ctx, packet->transport, &extension, sizeof(extension)))
			return false;
		packet->protocol = extension.nexthdr;
		packet->transport += (extension.hdrlen + 1) * 8;
	}
	return true;
}

/* False if there is too little of an IP packet to tell its protocol. */
static __always_inline bool read_packet(struct xdp_md *ctx, __be16 type, struct packet *packet)
{
	if (type == bpf_htons(ETH_P_IP))
		return read_ipv4(ctx, packet);
	if (type == bpf_htons(ETH_P_IPV6))
		return read_ipv6(ctx, packet);
	return false;
}

static __always_inline bool is_addressed_to(const struct packet *packet, const struct source *source)
{
	__be32 differs = 0, any = 0;

	if (packet->from.ip_version == 4)
		return source->ipv4 && packet->to[0] == source->ipv4;
#pragma clang loop unroll(full)
	for (int i = 0; i < 4; i++) {
		differs |= packet->to[i] ^ source->ipv6[i];
		any |= source->ipv6[i];
	}
	return any && !differs;
}

/* The checks that hold for every protocol. */
static __always_inline enum finding check_packet(struct xdp_md *ctx, const struct packet *packet,
						 const struct source *source)
{
	__u64 frame_len = bpf_xdp_get_buff_len(ctx);
	__u32 header_len = packet->transport - packet->start;

	if (packet->fragment)
		return FRAGMENT;
	if (frame_len > MAX_FRAME && (!source->carries_data || frame_len > LONG_FRAME))
		return OVERSIZED;
	if (packet->malformed || packet->transport > packet->end || packet->end > frame_len)
		return MALFORMED;
	if (packet->from.ip_version == 4 &&
	    sum_bytes(ctx, packet->start, header_len) != CHECKSUM_GOOD)
		return BAD_IP_CHECKSUM;
	return is_addressed_to(packet, source) ? VALID : BAD_SOURCE_ADDRESS;
}

static __always_inline __u64 pseudo_header(const struct packet *packet)
{
	return sum_four(packet->from.address) + sum_four(packet->to) + bpf_htons(packet->protocol) +
	       bpf_htons(packet->end - packet->transport);
}

/* The sum of the transport header and its payload. */
static __always_inline __u64 sum_transport(struct xdp_md *ctx, const struct packet *packet)
{
	return sum_bytes(ctx, packet->transport, packet->end - packet->transport);
}

/* A software link never finishes an offloaded checksum: the field keeps the pseudo-header's sum. */
static __always_inline bool transport_checksum_holds(struct xdp_md *ctx, const struct packet *packet,
						     __u16 field, const struct nic *nic)
{
	__u64 pseudo = pseudo_header(packet);

	if (nic->software && field == fold(pseudo))
		return true;
	return fold(pseudo + sum_transport(ctx, packet)) == CHECKSUM_GOOD;
}
