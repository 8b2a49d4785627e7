/* The Internet checksum (RFC 1071). */
#pragma once

#include <linux/bpf.h>

#include <bpf/bpf_helpers.h>

#include "layout.h"

#define CHECKSUM_GOOD 0xffff
#define CHUNK_LEN 64

static __always_inline __u16 fold(__u64 sum)
{
	sum = (sum & 0xffffffff) + (sum >> 32);
	sum = (sum & 0xffff) + (sum >> 16);
	sum = (sum & 0xffff) + (sum >> 16);
	return sum + (sum >> 16);
}

static __always_inline __u64 sum_four(const __u32 *words)
{
	return (__u64)words[0] + words[1] + words[2] + words[3];
}

/* Sums up to MAX_FRAME bytes that the caller knows to lie within the frame. */
static __always_inline __u64 sum_bytes(struct xdp_md *ctx, __u32 offset, __u64 len)
{
	__u64 sum = 0;

#pragma nounroll
	for (__u64 done = 0; done < MAX_FRAME && done < len; done += CHUNK_LEN) {
		__u32 chunk[CHUNK_LEN / 4] __attribute__((aligned(8))) = {};
		__u64 last = len - done - 1;

		if (last >= CHUNK_LEN)
			last = CHUNK_LEN - 1;
		/* The verifier cannot see the bounds that clang can, so keep the mask that shows them. */
		asm volatile("" : "+r"(last));
		bpf_xdp_load_bytes(ctx, offset + done, chunk, (last & (CHUNK_LEN - 1)) + 1);
		sum += sum_four(chunk) + sum_four(chunk + 4) + sum_four(chunk + 8) + sum_four(chunk + 12);
	}
	return sum;
}
