// The XDP programs that stand between the benchmark's checkers and its backends.
//
// `arrive` and `leave` give each address of one TCP stack a MAC of its own. `respond` answers SYNs
// inside VXLAN with no TCP stack, for rates that Linux cannot serve. All three count what they see.

#include <linux/bpf.h>
#include <linux/if_ether.h>
#include <linux/in.h>
#include <linux/ip.h>
#include <linux/tcp.h>
#include <linux/udp.h>

#include <bpf/bpf_endian.h>
#include <bpf/bpf_helpers.h>

// backends.rs has the same three.
#define SILENT_PORT 82
#define MAC_PREFIX 0x02, 0xfa, 0, 0
enum count { SYNS, ANSWERS, COUNTS };

#define VXLAN_PORT 4789

struct segment {
	struct ethhdr ethernet;
	struct iphdr ip;
	struct tcphdr tcp;
} __attribute__((packed, aligned(2)));

struct tunnel {
	struct ethhdr ethernet;
	struct iphdr ip;
	struct udphdr udp;
	__u8 vxlan[8];
	struct segment inner;
} __attribute__((packed, aligned(2)));

struct {
	__uint(type, BPF_MAP_TYPE_PERCPU_ARRAY);
	__uint(max_entries, COUNTS);
	__type(key, __u32);
	__type(value, __u64);
} counts SEC(".maps");

// While its one entry is set, `respond` is silent on every tenth port.
struct {
	__uint(type, BPF_MAP_TYPE_ARRAY);
	__uint(max_entries, 1);
	__type(key, __u32);
	__type(value, __u32);
} failing SEC(".maps");

// `respond` refuses the port in its one entry. With 0 it refuses none.
struct {
	__uint(type, BPF_MAP_TYPE_ARRAY);
	__uint(max_entries, 1);
	__type(key, __u32);
	__type(value, __u32);
} refused_port SEC(".maps");

#define SWAP(a, b)                                \
	do {                                      \
		__u8 kept[sizeof(a)];             \
		__builtin_memcpy(kept, &a, sizeof(a)); \
		__builtin_memcpy(&a, &b, sizeof(a));   \
		__builtin_memcpy(&b, kept, sizeof(a)); \
	} while (0)

static __always_inline void count(__u32 what)
{
	__u64 *total = bpf_map_lookup_elem(&counts, &what);

	if (total)
		*total += 1;
}

// The frame's first bytes, if it has that many.
static __always_inline void *head(struct xdp_md *frame, __u32 length)
{
	void *start = (void *)(long)frame->data;

	return start + length <= (void *)(long)frame->data_end ? start : 0;
}

static __always_inline int is_tcp(const struct segment *segment)
{
	return segment && segment->ethernet.h_proto == bpf_htons(ETH_P_IP) &&
	       segment->ip.ihl == 5 && segment->ip.protocol == IPPROTO_TCP;
}

static __always_inline __u16 checksum(__u32 sum, const void *bytes, int length)
{
	const volatile __u16 *words = bytes;

	asm volatile("" ::: "memory");
#pragma unroll
	for (int i = 0; i < length / 2; i++)
		sum += words[i];
	sum = (sum & 0xffff) + (sum >> 16);
	return ~(sum + (sum >> 16));
}

// Addresses a frame to the stack's own MAC, which ends in zeros.
SEC("xdp")
int arrive(struct xdp_md *frame)
{
	struct segment *segment = head(frame, sizeof(*segment));
	const __u8 own[ETH_ALEN] = { MAC_PREFIX, 0, 0 };

	if (!is_tcp(segment))
		return XDP_DROP;
	if (segment->tcp.syn)
		count(SYNS);
	if (segment->tcp.dest == bpf_htons(SILENT_PORT))
		return XDP_DROP;
	__builtin_memcpy(segment->ethernet.h_dest, own, ETH_ALEN);
	return XDP_PASS;
}

// Ends the sender's MAC as its address ends.
SEC("xdp")
int leave(struct xdp_md *frame)
{
	struct segment *segment = head(frame, sizeof(*segment));

	if (!is_tcp(segment))
		return XDP_DROP;
	if (segment->tcp.syn || segment->tcp.rst)
		count(ANSWERS);
	__builtin_memcpy(segment->ethernet.h_source + 4, (__u8 *)&segment->ip.saddr + 2, 2);
	return XDP_PASS;
}

// Turns a SYN into its SYN-ACK or RST, without options, and drops the other segments of a check.
SEC("xdp")
int respond(struct xdp_md *frame)
{
	struct tunnel *outer = head(frame, sizeof(*outer));

	if (!outer || outer->ethernet.h_proto != bpf_htons(ETH_P_IP) ||
	    outer->ip.protocol != IPPROTO_UDP || outer->udp.dest != bpf_htons(VXLAN_PORT) ||
	    !is_tcp(&outer->inner))
		return XDP_PASS;
	struct segment *inner = &outer->inner;
	if (!inner->tcp.syn)
		return XDP_DROP;
	count(SYNS);
	__u32 first = 0, *fail = bpf_map_lookup_elem(&failing, &first);
	if (fail && *fail && bpf_ntohs(inner->tcp.dest) % 10u == 0)
		return XDP_DROP;
	__u32 *refused = bpf_map_lookup_elem(&refused_port, &first);
	if (refused && *refused == bpf_ntohs(inner->tcp.dest)) {
		inner->tcp.syn = 0;
		inner->tcp.rst = 1;
	}
	int options = bpf_ntohs(inner->ip.tot_len) - sizeof(inner->ip) - sizeof(inner->tcp);

	SWAP(inner->ethernet.h_source, inner->ethernet.h_dest);
	SWAP(inner->ip.saddr, inner->ip.daddr);
	SWAP(inner->tcp.source, inner->tcp.dest);
	inner->tcp.ack_seq = bpf_htonl(bpf_ntohl(inner->tcp.seq) + 1);
	inner->tcp.seq = bpf_get_prandom_u32();
	inner->tcp.doff = sizeof(inner->tcp) / 4;
	inner->tcp.ack = 1;
	inner->tcp.ece = inner->tcp.cwr = 0;
	inner->tcp.check = 0;
	// The addresses, which the pseudo-header covers, come just before the TCP header.
	inner->tcp.check = checksum(bpf_htons(IPPROTO_TCP + sizeof(inner->tcp)),
				    (__u8 *)&inner->ip.saddr, 8 + sizeof(inner->tcp));
	inner->ip.tot_len = bpf_htons(sizeof(inner->ip) + sizeof(inner->tcp));
	inner->ip.check = 0;
	inner->ip.check = checksum(0, (__u8 *)&inner->ip, sizeof(inner->ip));

	SWAP(outer->ethernet.h_source, outer->ethernet.h_dest);
	SWAP(outer->ip.saddr, outer->ip.daddr);
	outer->udp.len = bpf_htons(sizeof(*outer) - ETH_HLEN - sizeof(outer->ip));
	outer->udp.check = 0;
	outer->ip.tot_len = bpf_htons(sizeof(*outer) - ETH_HLEN);
	outer->ip.check = 0;
	outer->ip.check = checksum(0, (__u8 *)&outer->ip, sizeof(outer->ip));

	if (options && bpf_xdp_adjust_tail(frame, -options))
		return XDP_DROP;
	count(ANSWERS);
	return XDP_TX;
}

char LICENSE[] SEC("license") = "Dual MIT/GPL";
