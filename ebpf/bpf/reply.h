/* What makes a packet a reply to a probe, protocol by protocol. */
#pragma once

#include "backend.h"
#include "datagram.h"
#include "packet.h"

#define TCP_FIN 0x01
#define TCP_SYN 0x02
#define TCP_RST 0x04
#define TCP_ACK 0x10

#define ICMP_ECHO_REPLY 0
#define ICMP_UNREACHABLE 3
#define ICMP_ECHO_REQUEST 8
#define ICMP_TIME_EXCEEDED 11
#define ICMP_PARAMETER_PROBLEM 12
#define ICMP6_UNREACHABLE 1
#define ICMP6_TIME_EXCEEDED 3
#define ICMP6_PARAMETER_PROBLEM 4
#define ICMP6_ECHO_REQUEST 128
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

/* The answers to a SYN, and for a source that opens connections, the segments that follow them. */
static __always_inline bool are_flags_expected(__u8 flags, const struct source *source)
{
	if (flags == (TCP_SYN | TCP_ACK) || (flags & ~TCP_ACK) == TCP_RST)
		return true;
	return source->carries_data && (flags & ~TCP_FIN) == TCP_ACK;
}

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
	if (!are_flags_expected(flags, source))
		return BAD_TCP_FLAGS;
	packet->is_data = !(flags & (TCP_SYN | TCP_RST));
	packet->is_syn_ack = flags == (TCP_SYN | TCP_ACK);
	return transport_checksum_holds(ctx, packet, tcp.checksum, nic) ? VALID : BAD_TCP_CHECKSUM;
}

/* The probe that an ICMP message answers. */
struct probe {
	/* Where it went. An error may come from another address, such as a firewall's. */
	__be32 backend[4];
	__be16 backend_port;
	__be16 source_port;
};

/* Whether an ICMP message of this type says that the packet which it quotes was discarded. */
static __always_inline bool is_error(bool ipv4, __u8 type)
{
	if (ipv4)
		return type == ICMP_UNREACHABLE || type == ICMP_TIME_EXCEEDED ||
		       type == ICMP_PARAMETER_PROBLEM;
	return type == ICMP6_UNREACHABLE || type == ICMP6_TIME_EXCEEDED ||
	       type == ICMP6_PARAMETER_PROBLEM;
}

/* Reads the TCP, UDP or echo request header that an error quotes. False if it quotes anything else. */
static __always_inline bool read_quote(struct xdp_md *ctx, const struct packet *packet,
				       struct probe *probe)
{
	__u32 offset = packet->transport + sizeof(struct icmp_header);
	bool ipv4 = packet->from.ip_version == 4;
	union {
		struct iphdr v4;
		struct ipv6hdr v6;
	} ip = {};
	/* TCP starts with its ports as UDP does. */
	union {
		struct udphdr ports;
		struct icmp_header echo;
	} header = {};
	__u8 protocol;

	if (ipv4) {
		if (bpf_xdp_load_bytes(ctx, offset, &ip, sizeof(ip.v4)) || *(__u8 *)&ip != PLAIN_IPV4)
			return false;
		probe->backend[0] = ip.v4.daddr;
		protocol = ip.v4.protocol;
		offset += sizeof(ip.v4);
	} else {
		if (bpf_xdp_load_bytes(ctx, offset, &ip, sizeof(ip.v6)))
			return false;
		__builtin_memcpy(probe->backend, &ip.v6.daddr, sizeof(probe->backend));
		protocol = ip.v6.nexthdr;
		offset += sizeof(ip.v6);
	}
	if (bpf_xdp_load_bytes(ctx, offset, &header, sizeof(header)))
		return false;
	if (protocol == IPPROTO_TCP || protocol == IPPROTO_UDP) {
		probe->backend_port = header.ports.dest;
		probe->source_port = header.ports.source;
		return true;
	}
	probe->backend_port = header.echo.identifier;
	probe->source_port = header.echo.sequence;
	return protocol == packet->protocol &&
	       header.echo.type == (ipv4 ? ICMP_ECHO_REQUEST : ICMP6_ECHO_REQUEST);
}

static __always_inline enum finding check_icmp_answer(struct xdp_md *ctx, const struct packet *packet,
						      const struct probe *probe,
						      const struct source *source)
{
	enum finding finding = check_packet(ctx, packet, source);

	if (finding != VALID)
		return finding;
	if (packet->transport + sizeof(struct icmp_header) > packet->end)
		return MALFORMED;
	if (bpf_ntohs(probe->source_port) < FIRST_PROBE_PORT)
		return BAD_SOURCE_PORT;

	/* No sender leaves this checksum to its NIC. */
	__u64 sum = sum_transport(ctx, packet);

	if (packet->from.ip_version == 6)
		sum += pseudo_header(packet);
	return fold(sum) == CHECKSUM_GOOD ? VALID : BAD_ICMP_CHECKSUM;
}

/* An echo reply, or an error about a packet that a check sends. Other ICMP is not ours. */
static __always_inline enum finding check_icmp(struct xdp_md *ctx, struct packet *packet,
					       const struct source *source)
{
	bool ipv4 = packet->from.ip_version == 4;
	struct icmp_header icmp = {};
	struct probe probe;

	if (packet->protocol != (ipv4 ? IPPROTO_ICMP : IPPROTO_ICMPV6) || packet->fragment ||
	    bpf_xdp_load_bytes(ctx, packet->transport, &icmp, sizeof(icmp)))
		return NOT_OURS;
	__builtin_memcpy(probe.backend, packet->from.address, sizeof(probe.backend));
	if (icmp.type == (ipv4 ? ICMP_ECHO_REPLY : ICMP6_ECHO_REPLY)) {
		probe.backend_port = icmp.identifier;
		probe.source_port = icmp.sequence;
	} else if (!is_error(ipv4, icmp.type) || !read_quote(ctx, packet, &probe)) {
		return NOT_OURS;
	}

	enum finding finding = check_icmp_answer(ctx, packet, &probe, source);

	/* The checksum needed the sender's address. From here on the packet stands for the backend. */
	__builtin_memcpy(packet->from.address, probe.backend, sizeof(probe.backend));
	packet->from.port = probe.backend_port;
	return finding;
}

/*
 * The one place that dispatches on the protocol. Fills in the backend's port. The check of the
 * backend is left to the caller, but for a datagram.
 */
static __always_inline enum finding check_reply(struct xdp_md *ctx, struct packet *packet,
						const struct ethhdr *frame,
						const struct source *source, const struct nic *nic)
{
	switch (packet->protocol) {
	case IPPROTO_TCP:
		return check_tcp(ctx, packet, source, nic);
	case IPPROTO_ICMP:
	case IPPROTO_ICMPV6:
		return check_icmp(ctx, packet, source);
	case IPPROTO_UDP:
		packet->is_data = true;
		return check_datagram(ctx, packet, frame, source, nic);
	default:
		return NOT_OURS;
	}
}
