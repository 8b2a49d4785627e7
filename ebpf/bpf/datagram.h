/* UDP, which is taken only for a source whose checks carry data. */
#pragma once

#include "backend.h"
#include "packet.h"

static __always_inline enum finding check_udp(struct xdp_md *ctx, struct packet *packet,
					      const struct udphdr *udp, const struct source *source,
					      const struct nic *nic)
{
	enum finding finding = check_packet(ctx, packet, source);
	__u32 len = bpf_ntohs(udp->len);

	if (finding != VALID)
		return finding;
	if (len < sizeof(*udp) || packet->transport + len > packet->end)
		return MALFORMED;
	if (bpf_ntohs(udp->dest) < FIRST_PROBE_PORT)
		return BAD_SOURCE_PORT;
	/* Zero means that there is no checksum (RFC 768), which IPv6 forbids (RFC 8200 section 8.1). */
	if (!udp->check)
		return packet->from.ip_version == 4 ? VALID : BAD_UDP_CHECKSUM;
	/* The checksum covers what UDP's own length says, which may be less than IP's. */
	packet->end = packet->transport + len;
	return transport_checksum_holds(ctx, packet, udp->check, nic) ? VALID : BAD_UDP_CHECKSUM;
}

/* Fragments, and datagrams from anyone but a backend, are not ours. Fills in the backend's port. */
static __always_inline enum finding check_datagram(struct xdp_md *ctx, struct packet *packet,
						   const struct ethhdr *frame,
						   const struct source *source, const struct nic *nic)
{
	struct udphdr udp;

	if (!source->carries_data || packet->fragment ||
	    bpf_xdp_load_bytes(ctx, packet->transport, &udp, sizeof(udp)))
		return NOT_OURS;
	packet->from.port = udp.source;

	enum finding sender = check_backend(&packet->from, frame, source->routed);

	if (sender == UNKNOWN_BACKEND)
		return NOT_OURS;

	enum finding finding = check_udp(ctx, packet, &udp, source, nic);

	return finding == VALID ? sender : finding;
}
