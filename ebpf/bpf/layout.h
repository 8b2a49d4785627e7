/* What the filter and the daemon share. src/filter/layout.rs mirrors it. */
#pragma once

#include <linux/if_ether.h>
#include <linux/types.h>

#define MAX_SOURCES 4096
/* Its MAC, the broadcast address, its solicited-node group, all nodes, and its two addresses. */
#define KEYS_PER_SOURCE 6
#define MAX_NICS 32
#define MAX_QUEUES 1024
/* A socket spaces its receive buffers by one of these, so nothing longer may be redirected to it. */
#define MAX_FRAME 256
#define LONG_FRAME 1408
#define FIRST_PROBE_PORT 1024
/* A source's replies are counted for this many rings. Any more rings share those counts. */
#define RING_COUNTS 16

/* Why a frame is dropped, then the two outcomes that are no drop. */
enum finding {
	FRAGMENT,
	OVERSIZED,
	MALFORMED,
	BAD_IP_CHECKSUM,
	BAD_SOURCE_ADDRESS,
	BAD_SOURCE_PORT,
	BAD_TCP_FLAGS,
	BAD_TCP_CHECKSUM,
	BAD_UDP_CHECKSUM,
	BAD_ICMP_CHECKSUM,
	UNKNOWN_BACKEND,
	BAD_BACKEND_MAC,
	RATE_LIMIT,
	DATA_RATE_LIMIT,
	VALID,
	NOT_OURS,
};

struct source_key {
	__u32 vni;
	__be16 udp_port;
	/* The inner destination. In a routed frame it is this host's router MAC. */
	__u8 mac[ETH_ALEN];
	/* Where a routed frame goes; both are zero for a bridged one. IPv4 takes the first word. */
	__u32 ip_version;
	__be32 address[4];
};

struct source {
	/* The token bucket, in nanoseconds: what a reply costs, and how much may be owed. */
	__u64 cost;
	__u64 burst;
	/* All zero in a family that the source lacks. */
	__be32 ipv6[4];
	__be32 ipv4;
	__u32 index;
	/* Whether its ARP and ND are taken too. It is then also listed under the MACs that they go to. */
	__u16 discovery;
	/* Whether the segments of connections, datagrams, and frames of up to LONG_FRAME are taken too. */
	__u16 carries_data;
	/* Whether this is its entry for routed frames. */
	__u32 routed;
};

struct backend_key {
	/* An IPv4 address takes the first word. */
	__be32 address[4];
	__u32 source;
	__be16 port;
	__u16 ip_version;
};

/* Who may send a backend's replies. Those of a station come bridged, and those of a router routed. */
enum sender {
	ANY_SENDER,
	STATION,
	ROUTER,
	ROUTER_SET,
};

struct backend {
	/* The sender's. For ROUTER_SET it is the id of the set. */
	__u8 mac[ETH_ALEN];
	__u16 sender;
};

/* An IPv4 backend takes one. An IPv6 backend takes two, of which the first is at an even place. */
union backend_slot {
	struct {
		__be32 address;
		__u16 source;
		__be16 port;
		struct backend backend;
	};
	__be32 rest_of_address[3];
};

#define BUCKET_SLOTS 16

/* The array of these starts with one that holds only a __u32: the number of those that follow. */
struct backend_bucket {
	/*
	 * For a backend's first slot, six bits of its hash and then half its IP version, which is 2 or 3.
	 * It is 1 for a second slot, and 0 for a free one.
	 */
	__u8 tags[BUCKET_SLOTS];
	union backend_slot slots[BUCKET_SLOTS];
};

/* One member of a set of router MACs. */
struct router_key {
	__u8 set[ETH_ALEN];
	__u8 mac[ETH_ALEN];
};

struct nic {
	__u32 first_socket;
	__u16 software;
	/* Whether frames can leave it by XDP_TX. */
	__u16 transmits;
};

/* What tokens are made with. */
struct secret {
	__u64 key[2];
	/* Added to the clock to give a probe's slot. */
	__u64 epoch;
};

/* Where a reply comes from. A token is a keyed hash of these bytes and a slot. */
struct reply_origin {
	/* An IPv4 address takes the first word. */
	__be32 address[4];
	__be32 vtep[4];
	__u8 mac[ETH_ALEN];
	__be16 port;
	__u32 vni;
	__u16 ip_version;
	__u16 vtep_version;
} __attribute__((aligned(8)));

/* A SYN-ACK that the filter has reset. */
struct reset_reply {
	struct reply_origin origin;
	__u64 at;
	__be32 to[4];
	__u8 to_mac[ETH_ALEN];
	__be16 to_port;
	__u32 token;
};

/* Frames that wait in a ring. There are none if the daemon has begun another reading since. */
struct unread {
	__u16 reading;
	__u16 frames;
};

/* The daemon maps the two structures below into its memory. */

struct source_state {
	/* By finding; VALID counts redirected replies. */
	__u64 counts[VALID + 1];
	/* When the token buckets, for replies and for ARP and ND, will be full again. */
	__u64 full_at;
	__u64 discovery_full_at;
	__u64 rejected_at;
	__u64 rejected_for;
	struct backend_key rejected;
	/* Its replies in each ring, and its ARP and ND in all of them. */
	struct unread replies[RING_COUNTS];
	struct unread discovery;
};

/* Each has a bit for every digest of a VNI with a MAC or an address, set if a source's key has it. */
enum bitmap {
	SOURCE_MACS,
	ROUTER_MACS,
	SOURCE_ADDRESSES,
	BITMAPS,
};

struct globals {
	__u64 unbound;
	/* Counts the times that the daemon has begun to empty the rings. */
	__u32 reading;
	/* How many frames one source may add to a ring between two readings; 0 for any number. */
	__u32 ring_share;
	/* Whether the kernel can give a socket a frame that is not all in its linear part. */
	__u64 sockets_take_multi_buffer;
	struct secret secret;
	/* SYN-ACKs that were turned into RSTs. */
	__u64 resets;
	/* Whether the daemon sleeps until the next of them. */
	__u64 wants_wakeup;
	/* They spare nearly all other traffic the hash lookup. */
	__u64 bitmaps[BITMAPS][65536 / 64];
};
