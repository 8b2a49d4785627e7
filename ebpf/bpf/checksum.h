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

static __always_inline __u64 sum_chunk(const __u32 *words)
{
	return sum_four(words) + sum_four(words + 4) + sum_four(words + 8) + sum_four(words + 12);
}

/* Copies and sums up to one chunk of the `len` bytes, which are not zero and lie within the frame. */
static __always_inline __u64 sum_chunk_copy(struct xdp_md *ctx, __u32 offset, __u64 len)
{
	__u32 chunk[CHUNK_LEN / 4] __attribute__((aligned(8))) = {};
	__u64 last = len - 1;

	if (last >= CHUNK_LEN)
		last = CHUNK_LEN - 1;
	/* The verifier cannot see the bounds that clang can, so keep the mask that shows them. */
	asm volatile("" : "+r"(last));
	bpf_xdp_load_bytes(ctx, offset, chunk, (last & (CHUNK_LEN - 1)) + 1);
	return sum_chunk(chunk);
}

/*
 * Sums up to LONG_FRAME bytes: in place as far as the frame's linear part goes, and then by copying.
 * It is not static, so that the verifier follows its loops once, and not for each way to a call.
 */
__noinline __u32 sum_bytes(struct xdp_md *ctx, __u64 offset, __u64 len)
{
	void *end = (void *)(long)ctx->data_end;
	__u64 sum = 0, done;

	if (offset > LONG_FRAME)
		return 0;

	void *next = (void *)(long)ctx->data + offset;

	/* Most calls are for a header, which is a few whole words. */
	if (len < CHUNK_LEN && len % sizeof(__u32) == 0) {
		const __u32 *word = next;

#pragma nounroll
		for (done = 0; done < CHUNK_LEN; done += sizeof(*word), word++) {
			asm volatile("" : "+r"(word), "+r"(len));
			if (done == len)
				return fold(sum);
			if ((void *)(word + 1) > end)
				break;
			sum += *word;
		}
		return fold(sum_chunk_copy(ctx, offset, len));
	}
#pragma nounroll
	for (done = 0; done < LONG_FRAME && done + CHUNK_LEN <= len; done += CHUNK_LEN) {
		/* Otherwise clang may compare another register than the one that it reads by. */
		asm volatile("" : "+r"(next));
		if (next + CHUNK_LEN > end)
			break;
		sum += sum_chunk(next);
		next += CHUNK_LEN;
	}
#pragma nounroll
	for (; done < LONG_FRAME && done < len; done += CHUNK_LEN)
		sum += sum_chunk_copy(ctx, offset + done, len - done);
	return fold(sum);
}
