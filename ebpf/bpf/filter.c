/* Takes valid replies to probes off the underlay NIC, and leaves everyone else's frames alone. */
#include "discovery.h"
#include "maps.h"
#include "reply.h"
#include "reset.h"
#include "source.h"

static __always_inline bool is_within_rate(const struct source *source, __u64 full_at, __u64 now)
{
	return full_at <= now || full_at - now + source->cost <= source->burst;
}

/* Takes no lock: CPUs that race let a few replies too many through, and never too few. */
static __always_inline bool take_from_rate(const struct source *source, __u64 *bucket, __u64 now)
{
	__u64 full_at = *bucket;

	if (!is_within_rate(source, full_at, now))
		return false;
	if (full_at <= now)
		*bucket = now + source->cost;
	else
		__sync_fetch_and_add(bucket, source->cost);
	return true;
}

/* A burst that is within its rate can still outrun the daemon, and must leave room for others. */
static __always_inline bool take_place(struct unread *unread, __u16 reading, __u32 most)
{
	if (unread->reading != reading)
		*unread = (struct unread){ .reading = reading };
	if (most && unread->frames >= most)
		return false;
	unread->frames++;
	return true;
}

/* Puts the time of arrival over the outer MACs, which have done their job. */
static __always_inline void stamp(struct xdp_md *ctx, __u64 now)
{
	__u64 *start = (void *)(long)ctx->data;

	if ((void *)(start + 1) <= (void *)(long)ctx->data_end)
		*start = now;
	else
		bpf_xdp_store_bytes(ctx, 0, &now, sizeof(now));
}

static __always_inline bool reset_within_rate(struct xdp_md *ctx, const struct packet *packet,
					      const struct source *source,
					      struct source_state *state)
{
	__u64 now = bpf_ktime_get_boot_ns();

	if (!is_within_rate(source, state->full_at, now) || !reset(ctx, packet, now))
		return false;
	take_from_rate(source, &state->full_at, now);
	return true;
}

static __always_inline bool has_socket(__u32 queue, __u32 socket)
{
	return queue < MAX_QUEUES && bpf_map_lookup_elem(&sockets, &socket);
}

/* Whether a redirect would bring the frame to a socket, rather than lose it uncounted. */
static __always_inline bool can_deliver(struct xdp_md *ctx, __u64 frame_len, __u32 queue,
					__u32 socket, const struct globals *shared)
{
	void *data = (void *)(long)ctx->data;
	void *end = (void *)(long)ctx->data_end;

	if (!shared->sockets_take_multi_buffer && frame_len != (__u64)(end - data))
		return false;
	return has_socket(queue, socket);
}

SEC("xdp.frags")
int evpulse(struct xdp_md *ctx)
{
	struct arrival arrival;
	struct source *source = find_source(ctx, &arrival);

	if (!source)
		return XDP_PASS;

	struct globals *shared = arrival.shared;
	__u32 ifindex = ctx->ingress_ifindex, queue = ctx->rx_queue_index, index = source->index;
	struct nic *nic = bpf_map_lookup_elem(&nics, &ifindex);
	struct source_state *state = bpf_map_lookup_elem(&states, &index);
	struct packet packet = { .from.source = index, .start = arrival.inner_offset };

	if (!nic || !state)
		return XDP_PASS;

	bool to_group = arrival.inner.h_dest[0] & 1;
	__be16 type = arrival.inner.h_proto;
	__u32 socket = nic->first_socket + queue;
	__u64 finding = NOT_OURS;

	if (!to_group && read_packet(ctx, type, &packet))
		finding = check_reply(ctx, &packet, &arrival.inner, source, nic);
	if (finding == NOT_OURS &&
	    !(source->discovery && is_discovery(ctx, type, packet.start, to_group, source)))
		return XDP_PASS;

	if (finding == VALID && packet.is_syn_ack && nic->transmits &&
	    has_socket(queue, socket) && reset_within_rate(ctx, &packet, source, state))
		return XDP_TX;
	if (finding == VALID && packet.protocol != IPPROTO_UDP)
		finding = check_backend(&packet.from, &arrival.inner, source->routed);

	__u64 frame_len = bpf_xdp_get_buff_len(ctx);

	/* Without a socket nothing is dropped, so a filter that outlives its daemon is harmless. */
	if (!can_deliver(ctx, frame_len, queue, socket, shared)) {
		if (finding == VALID)
			__sync_fetch_and_add(&shared->unbound, 1);
		return XDP_PASS;
	}
	/*
	 * It goes on to the monitor port. It is not counted as unbound, since that count excuses every
	 * tenant's timeouts, and any backend can send a long frame.
	 */
	if (frame_len > MAX_FRAME && source->carries_data &&
	    (frame_len > LONG_FRAME || !bpf_map_lookup_elem(&long_sockets, &socket)))
		return XDP_PASS;

	__u64 now = bpf_ktime_get_boot_ns();
	/* The NIC's place among the sockets keeps the first queues of two NICs apart. */
	struct unread *unread = &state->replies[(queue + socket / MAX_QUEUES) % RING_COUNTS];

	/* Any station can ask for the source, so questions must not use up what replies are allowed. */
	if (finding == NOT_OURS) {
		if (!take_from_rate(source, &state->discovery_full_at, now) ||
		    !take_place(&state->discovery, shared->reading, shared->ring_share / 2))
			return XDP_PASS;
		finding = VALID;
	} else if (finding == VALID) {
		/* Long answers leave room for the replies to probes. */
		__u32 most = shared->ring_share - (packet.is_data ? shared->ring_share / 4 : 0);

		if (!take_from_rate(source, &state->full_at, now) ||
		    !take_place(unread, shared->reading, most))
			finding = packet.is_data ? DATA_RATE_LIMIT : RATE_LIMIT;
	}
	/* It always is within bounds, which the verifier must see. */
	asm volatile("" : "+r"(finding));
	if (finding > VALID)
		return XDP_PASS;
	__sync_fetch_and_add(&state->counts[finding], 1);
	if (finding != VALID) {
		state->rejected = packet.from;
		state->rejected_for = finding;
		state->rejected_at = now;
		return XDP_DROP;
	}
	stamp(ctx, now);
	if (frame_len > MAX_FRAME)
		return bpf_redirect_map(&long_sockets, socket, XDP_DROP);
	return bpf_redirect_map(&sockets, socket, XDP_DROP);
}

char LICENSE[] SEC("license") = "MIT OR Apache-2.0";
