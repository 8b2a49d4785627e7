/* Turns a SYN-ACK that has its probe's token into the RST that ends the probe. */
#pragma once

#include "maps.h"
#include "reply.h"
#include "token.h"

#define HOP_LIMIT 64
#define DONT_FRAGMENT bpf_htons(0x4000)
/* The dynamic range, as RFC 7348 section 5 recommends. */
#define FIRST_TUNNEL_PORT 0xc000

/* The headers of a frame that has no tag, IP options or extension headers, and is in one buffer. */
struct plain_frame {
	struct ethhdr *ethernet;
	struct tunnel *tunnel;
	struct tcp_header *tcp;
	bool outer_ipv4;
	bool inner_ipv4;
};

static __always_inline __u32 ip_header_len(bool ipv4)
{
	return ipv4 ? sizeof(struct iphdr) : sizeof(struct ipv6hdr);
}

/* Whether an IP header has that version, and says that its packet is `len` bytes long. */
static __always_inline bool is_exact(const void *header, bool ipv4, __u64 len)
{
	const struct iphdr *v4 = header;
	const struct ipv6hdr *v6 = header;

	if (ipv4)
		return v4->version == 4 && bpf_ntohs(v4->tot_len) == len;
	return v6->version == 6 && sizeof(*v6) + bpf_ntohs(v6->payload_len) == len;
}

/* The families are constants at each call, so that all offsets are. */
static __always_inline bool find_plain_frame(struct xdp_md *ctx, const struct packet *packet,
					     bool outer_ipv4, bool inner_ipv4,
					     struct plain_frame *frame)
{
	void *data = (void *)(long)ctx->data;
	void *end = (void *)(long)ctx->data_end;
	__u64 len = end - data;
	__u32 tunnel = ETH_HLEN + ip_header_len(outer_ipv4);
	__u32 start = tunnel + sizeof(struct tunnel);
	__u32 transport = start + ip_header_len(inner_ipv4);

	if (packet->start != start || packet->transport != transport ||
	    data + transport + sizeof(struct tcp_header) > end || len != bpf_xdp_get_buff_len(ctx))
		return false;
	*frame = (struct plain_frame){ data, data + tunnel, data + transport, outer_ipv4, inner_ipv4 };
	return frame->ethernet->h_proto == bpf_htons(outer_ipv4 ? ETH_P_IP : ETH_P_IPV6) &&
	       packet->from.ip_version == (inner_ipv4 ? 4 : 6) &&
	       is_exact(frame->ethernet + 1, outer_ipv4, len - ETH_HLEN) &&
	       /* The RST will have that MAC as its source. */
	       !(frame->ethernet->h_dest[0] & 1);
}

static __always_inline void copy_halves(void *to, const void *from, int len)
{
#pragma clang loop unroll(full)
	for (int i = 0; i < len / 2; i++)
		((__u16 *)to)[i] = ((const __u16 *)from)[i];
}

static __always_inline void read_origin(const struct plain_frame *frame,
					const struct packet *packet, struct reply_origin *origin)
{
	const void *outer = frame->ethernet + 1;

	*origin = (struct reply_origin){
		.port = packet->from.port,
		.vni = bpf_ntohl(frame->tunnel->vni) >> 8,
		.ip_version = packet->from.ip_version,
		.vtep_version = frame->outer_ipv4 ? 4 : 6,
	};
	__builtin_memcpy(origin->address, packet->from.address, sizeof(origin->address));
	if (frame->outer_ipv4)
		origin->vtep[0] = ((const struct iphdr *)outer)->saddr;
	else
		__builtin_memcpy(origin->vtep, outer + offsetof(struct ipv6hdr, saddr), 16);
	copy_halves(origin->mac, frame->tunnel->inner.h_source, ETH_ALEN);
}

/* Swaps the `len` bytes at `first` with those that follow them. */
static __always_inline void swap_pair(void *first, int len)
{
	__u16 *one = first, *other = first + len;

#pragma clang loop unroll(full)
	for (int i = 0; i < len / 2; i++) {
		__u16 kept = one[i];

		one[i] = other[i];
		other[i] = kept;
	}
}

static __always_inline __u64 sum_in_place(const void *start, int len)
{
	const __u32 *words = start;
	__u64 sum = 0;

	/* The headers were just written through pointers of other types. */
	asm volatile("" ::: "memory");
#pragma clang loop unroll(full)
	for (int i = 0; i < len / 4; i++)
		sum += words[i];
	return sum + (len % 4 ? ((const __u16 *)start)[len / 2 - 1] : 0);
}

/* Addresses an IP header back to its sender, and gives the sum of its payload's pseudo-header. */
static __always_inline __u64 turn_ip(void *header, bool ipv4, __u8 protocol, __u16 payload_len)
{
	__u64 pseudo = bpf_htons(protocol) + bpf_htons(payload_len);

	if (ipv4) {
		struct iphdr *ip = header;

		*ip = (struct iphdr){
			.version = 4,
			.ihl = sizeof(*ip) / 4,
			.tot_len = bpf_htons(sizeof(*ip) + payload_len),
			.frag_off = DONT_FRAGMENT,
			.ttl = HOP_LIMIT,
			.protocol = protocol,
			.saddr = ip->daddr,
			.daddr = ip->saddr,
		};
		ip->check = ~fold(sum_in_place(ip, sizeof(*ip)));
		return pseudo + ip->saddr + ip->daddr;
	}

	struct ipv6hdr *ip = header;

	/* The version, with no traffic class and no flow label. */
	*(__be32 *)ip = bpf_htonl(6 << 28);
	ip->payload_len = bpf_htons(payload_len);
	ip->hop_limit = HOP_LIMIT;
	swap_pair(&ip->saddr, sizeof(ip->saddr));
	return pseudo + sum_in_place(&ip->saddr, 2 * sizeof(ip->saddr));
}

/* It is the frame that the daemon would send, and goes to the neighbour that the SYN-ACK came from. */
static __always_inline void write_reset(struct xdp_md *ctx, const struct plain_frame *frame,
					__u32 token)
{
	struct tunnel *tunnel = frame->tunnel;
	struct tcp_header *tcp = frame->tcp;
	__u16 udp_len = sizeof(*tunnel) + ip_header_len(frame->inner_ipv4) + sizeof(*tcp);
	__u64 pseudo;

	*tcp = (struct tcp_header){
		.from_port = tcp->to_port,
		.to_port = tcp->from_port,
		.sequence = tcp->acknowledgement,
		.data_offset = sizeof(*tcp) / 4 << 4,
		.flags = TCP_RST,
	};
	pseudo = turn_ip(tunnel + 1, frame->inner_ipv4, IPPROTO_TCP, sizeof(*tcp));
	tcp->checksum = ~fold(pseudo + sum_in_place(tcp, sizeof(*tcp)));

	swap_pair(tunnel->inner.h_dest, ETH_ALEN);
	tunnel->flags = VXLAN_HAS_VNI;
	__builtin_memset(tunnel->reserved, 0, sizeof(tunnel->reserved));
	tunnel->vni &= bpf_htonl(0xffffff00);
	tunnel->udp.source = bpf_htons(FIRST_TUNNEL_PORT | (token ^ token >> 16));
	tunnel->udp.len = bpf_htons(udp_len);
	tunnel->udp.check = 0;
	pseudo = turn_ip(frame->ethernet + 1, frame->outer_ipv4, IPPROTO_UDP, udp_len);
	/* Linux drops a zero checksum over IPv6 unless it is told otherwise. */
	if (!frame->outer_ipv4)
		tunnel->udp.check = (__u16)~fold(pseudo + sum_in_place(tunnel, udp_len)) ?: 0xffff;
	swap_pair(frame->ethernet->h_dest, ETH_ALEN);

	/* If this fails, the SYN-ACK's options stay behind the packet as padding. */
	bpf_xdp_adjust_tail(ctx, ETH_HLEN + ip_header_len(frame->outer_ipv4) + udp_len -
					 bpf_xdp_get_buff_len(ctx));
}

static __always_inline bool reset_plain_frame(struct xdp_md *ctx, const struct packet *packet,
					      const struct plain_frame *frame,
					      struct globals *shared, __u64 now)
{
	__u32 token = bpf_ntohl(frame->tcp->acknowledgement) - 1;
	__u64 slot = slot_of(&shared->secret, bpf_ntohs(frame->tcp->to_port), now);
	struct reply_origin origin;

	read_origin(frame, packet, &origin);
	if (token_of(&shared->secret, &origin, slot) != token)
		return false;

	struct reset_reply *record = bpf_ringbuf_reserve(&reset_replies, sizeof(*record), 0);

	if (!record)
		return false;
	record->origin = origin;
	record->at = now;
	__builtin_memcpy(record->to, packet->to, sizeof(record->to));
	copy_halves(record->to_mac, frame->tunnel->inner.h_dest, ETH_ALEN);
	record->to_port = frame->tcp->to_port;
	record->token = token;
	/* It is a barrier too: a daemon whose wish is not seen below has yet to look at the ring. */
	__sync_fetch_and_add(&shared->resets, 1);
	bpf_ringbuf_submit(record, shared->wants_wakeup ? 0 : BPF_RB_NO_WAKEUP);
	write_reset(ctx, frame, token);
	return true;
}

/*
 * Takes a SYN-ACK that has passed all checks but that of its backend. Its token stands for that one
 * too, since it was made from the backend's address, port, MAC, VNI and VTEP.
 *
 * True if the daemon has been told of the SYN-ACK, and the frame is now its RST. If not, the frame
 * is untouched. It is not static, so that its stack is not added to that of the checksums.
 */
__noinline int reset(struct xdp_md *ctx, const struct packet *packet, __u64 now)
{
	struct globals *shared = only_entry(&globals);
	struct plain_frame frame;

	if (!packet || !shared)
		return false;
	if (find_plain_frame(ctx, packet, true, true, &frame))
		return reset_plain_frame(ctx, packet, &frame, shared, now);
	if (find_plain_frame(ctx, packet, true, false, &frame))
		return reset_plain_frame(ctx, packet, &frame, shared, now);
	if (find_plain_frame(ctx, packet, false, true, &frame))
		return reset_plain_frame(ctx, packet, &frame, shared, now);
	if (find_plain_frame(ctx, packet, false, false, &frame))
		return reset_plain_frame(ctx, packet, &frame, shared, now);
	return false;
}
