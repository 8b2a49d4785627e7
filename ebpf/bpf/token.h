/* The token that a probe has as its sequence number. engine/src/prober/tuples.rs makes it. */
#pragma once

#include "layout.h"

#define SLOT_BITS 21
#define PROBE_PORTS (65536 - FIRST_PROBE_PORT)
/* A probe's slot may be this far ahead of the clock. */
#define RUN_AHEAD 32

/* The latest slot of the clock that can have used this source port. */
static __always_inline __u64 slot_of(const struct secret *secret, __u16 port, __u64 now)
{
	__u64 latest = ((now + secret->epoch) >> SLOT_BITS) + RUN_AHEAD;

	return latest - (latest - (port - FIRST_PROBE_PORT)) % PROBE_PORTS;
}

/* SipHash-1-3 (Aumasson and Bernstein, 2012) of whole words. */
struct siphash {
	__u64 v0, v1, v2, v3;
};

static __always_inline __u64 rotate(__u64 word, int bits)
{
	return word << bits | word >> (64 - bits);
}

static __always_inline void sip_round(struct siphash *s)
{
	s->v0 += s->v1;
	s->v2 += s->v3;
	s->v1 = rotate(s->v1, 13) ^ s->v0;
	s->v3 = rotate(s->v3, 16) ^ s->v2;
	s->v0 = rotate(s->v0, 32) + s->v3;
	s->v2 += s->v1;
	s->v1 = rotate(s->v1, 17) ^ s->v2;
	s->v3 = rotate(s->v3, 21) ^ s->v0;
	s->v2 = rotate(s->v2, 32);
}

static __always_inline struct siphash sip_begin(const struct secret *secret)
{
	return (struct siphash){
		secret->key[0] ^ 0x736f6d6570736575,
		secret->key[1] ^ 0x646f72616e646f6d,
		secret->key[0] ^ 0x6c7967656e657261,
		secret->key[1] ^ 0x7465646279746573,
	};
}

static __always_inline void sip_add(struct siphash *s, __u64 word)
{
	s->v3 ^= word;
	sip_round(s);
	s->v0 ^= word;
}

static __always_inline __u64 sip_end(struct siphash *s, __u64 words)
{
	sip_add(s, words * sizeof(__u64) << 56);
	s->v2 ^= 0xff;
	sip_round(s);
	sip_round(s);
	sip_round(s);
	return s->v0 ^ s->v1 ^ s->v2 ^ s->v3;
}

static __always_inline __u32 token_of(const struct secret *secret,
				      const struct reply_origin *origin, __u64 slot)
{
	const __u64 *words = (const __u64 *)origin;
	const int count = sizeof(*origin) / sizeof(*words);
	struct siphash hash = sip_begin(secret);

#pragma clang loop unroll(full)
	for (int i = 0; i < count; i++)
		sip_add(&hash, words[i]);
	sip_add(&hash, slot);
	return sip_end(&hash, count + 1);
}
