// Adds up the time for which each core is awake: from the first sign of life until it halts again.

#include <linux/bpf.h>

#include <bpf/bpf_helpers.h>

// The state that the tracepoint cpu_idle reports when a core leaves idle.
#define IDLE_EXIT ((__u32)-1)

struct waking {
	__u64 total;
	// Zero while the core is halted.
	__u64 since;
};

struct {
	__uint(type, BPF_MAP_TYPE_PERCPU_ARRAY);
	__uint(max_entries, 1);
	__type(key, __u32);
	__type(value, struct waking);
} awake SEC(".maps");

static __always_inline int note(int is_awake)
{
	__u32 only = 0;
	struct waking *core = bpf_map_lookup_elem(&awake, &only);

	if (!core)
		return 0;
	if (is_awake && !core->since) {
		core->since = bpf_ktime_get_ns();
	} else if (!is_awake && core->since) {
		__u64 span = bpf_ktime_get_ns() - core->since;

		core->since = 0;
		core->total += span;
	}
	return 0;
}

SEC("raw_tp")
int idle(struct bpf_raw_tracepoint_args *event)
{
	return note((__u32)event->args[0] == IDLE_EXIT);
}

// The interrupt that wakes a core, and the softirqs that follow it, run before it leaves idle.
SEC("raw_tp")
int interrupt(void *event __attribute__((unused)))
{
	return note(1);
}

char LICENSE[] SEC("license") = "Dual MIT/GPL";
