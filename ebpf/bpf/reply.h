/* What makes a packet a reply to a probe, protocol by protocol. */
#pragma once

#include "packet.h"

#define TCP_FIN 0x01
#define TCP_SYN 0x02
#define TCP_RST 0x04
#define TCP_ACK 0x10

#define ICMP_ECHO_REPLY 0
#define ICMP_UNREACHABLE 3
#define ICMP6_UNREACHABLE 1
#define ICMP6_ECHO_REPLY 129
/* Version 4 with no options, as every probe has. */
#define PLAIN_IPV4 0x45

struct icmp_header {
	__u8 type;
	__u8 code;
	__u16 checksum;
	/* Of an echo: the backend's port and the probe's. */
	__be16 identifier;
	__be16 sequence;
};

struct tcp_header {
	__be16 from_port;
	__be16 to_port;
	__be32 sequence;
	__be32 acknowledgement;
	__u8 data_offset;
	__u8 flags;
	__be16 window;
	__u16 checksum;
	__be16 urgent;
};

static __always_inline enum finding check_tcp(struct xdp_md *ctx, struct packet *packet,
					      const struct source *source, const struct nic *nic)
{
	struct tcp_header tcp = {};

	/* Read first, so that a rejection names the port. If it is cut short, it stays zero. */
	if (!packet->fragment)
		bpf_xdp_load_bytes(ctx, packet->transport, &tcp, sizeof(tcp));
	packet->from.port = tcp.from_port;

	enum finding finding = check_packet(ctx, packet, source);
	__u32 header_len = (tcp.data_offset >> 4) * 4;
	__u8 flags = tcp.flags & (TCP_FIN | TCP_SYN | TCP_RST | TCP_ACK);

	if (finding != VALID)
		return finding;
	if (header_len < sizeof(tcp) || packet->transport + header_len > packet->end)
		return MALFORMED;
	if (bpf_ntohs(tcp.to_port) < FIRST_PROBE_PORT)
		return BAD_SOURCE_PORT;
	if (flags != (TCP_SYN | TCP_ACK) && (flags & ~TCP_ACK) != TCP_RST)
		return BAD_TCP_FLAGS;
	return transport_checksum_holds(ctx, packet, tcp.checksum, nic) ? VALID : BAD_TCP_CHECKSUM;
}

/* Reads the UDP header that an error quotes. False if it quotes anything else. */
static __always_inline bool read_quote(struct xdp_md *ctx, const struct packet *packet,
				       struct udphdr *udp)
{
	__u32 offset = packet->transport + sizeof(struct icmp_header);
	__u8 ip[12] = {};

	if (bpf_xdp_load_bytes(ctx, offset, ip, sizeof(ip)))
		return false;
	if (packet->from.ip_version == 4) {
		if (ip[0] != PLAIN_IPV4 || ip[__builtin_offsetof(struct iphdr, protocol)] != IPPROTO_UDP)
			return false;
		offset += sizeof(struct iphdr);
	} else {
		if (ip[__builtin_offsetof(struct ipv6hdr, nexthdr)] != IPPROTO_UDP)
			return false;
		offset += sizeof(struct ipv6hdr);
	}
	return !bpf_xdp_load_bytes(ctx, offset, udp, sizeof(*udp));
}

/* An echo reply, or "destination unreachable" about a datagram. Other ICMP is not ours. */
static __always_inline enum finding check_icmp(struct xdp_md *ctx, struct packet *packet,
					       const struct source *source)
{
	bool ipv4 = packet->from.ip_version == 4;
	struct icmp_header icmp = {};
	struct udphdr quoted = {};
	__be16 probe_port;

	if (packet->protocol != (ipv4 ? IPPROTO_ICMP : IPPROTO_ICMPV6) || packet->fragment ||
	    bpf_xdp_load_bytes(ctx, packet->transport, &icmp, sizeof(icmp)))
		return NOT_OURS;
	if (icmp.type == (ipv4 ? ICMP_ECHO_REPLY : ICMP6_ECHO_REPLY)) {
		packet->from.port = icmp.identifier;
		probe_port = icmp.sequence;
	} else if (icmp.type == (ipv4 ? ICMP_UNREACHABLE : ICMP6_UNREACHABLE) &&
		   read_quote(ctx, packet, &quoted)) {
		packet->from.port = quoted.dest;
		probe_port = quoted.source;
	} else {
		return NOT_OURS;
	}

	enum finding finding = check_packet(ctx, packet, source);

	if (finding != VALID)
		return finding;
	if (packet->transport + sizeof(icmp) > packet->end)
		return MALFORMED;
	if (bpf_ntohs(probe_port) < FIRST_PROBE_PORT)
		return BAD_SOURCE_PORT;

	/* No sender leaves this checksum to its NIC. */
	__u64 sum = sum_bytes(ctx, packet->transport, packet->end - packet->transport);

	return fold(ipv4 ? sum : sum + pseudo_header(packet)) == CHECKSUM_GOOD ? VALID :
										 BAD_ICMP_CHECKSUM;
}

/* The one place that dispatches on the protocol. Fills in the backend's port. */
static __always_inline enum finding check_reply(struct xdp_md *ctx, struct packet *packet,
						const struct source *source, const struct nic *nic)
{
	switch (packet->protocol) {
	case IPPROTO_TCP:
		return check_tcp(ctx, packet, source, nic);
	case IPPROTO_ICMP:
	case IPPROTO_ICMPV6:
		return check_icmp(ctx, packet, source);
	default:
		return NOT_OURS;
	}
}
