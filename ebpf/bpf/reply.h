/* What makes a packet a reply to a probe, protocol by protocol. */
#pragma once

#include "packet.h"

#define TCP_FIN 0x01
#define TCP_SYN 0x02
#define TCP_RST 0x04
#define TCP_ACK 0x10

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

/* The one place that dispatches on the protocol. Fills in the backend's port. */
static __always_inline enum finding check_reply(struct xdp_md *ctx, struct packet *packet,
						const struct source *source, const struct nic *nic)
{
	switch (packet->protocol) {
	case IPPROTO_TCP:
		return check_tcp(ctx, packet, source, nic);
	default:
		return NOT_OURS;
	}
}
