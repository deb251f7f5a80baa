// SPDX-License-Identifier: Apache-2.0 OR GPL-2.0-only

//go:build ignore

/*
 * Steers this node's RoCEv2 to AF_XDP, drops what is broken, and passes the rest.
 *
 * Every frame that the interface receives runs through here. One that is not
 * RoCE leaves after a few compares and one per-CPU increment.
 *
 * Without CAP_PERFMON the verifier lets a packet pointer move by constants
 * only. So no header has a variable length here, which RoCEv2 does not need:
 * it forbids IP options, extension headers and fragments.
 */
#include <linux/bpf.h>
#include <linux/if_ether.h>
#include <linux/in.h>
#include <linux/ip.h>
#include <linux/ipv6.h>
#include <linux/udp.h>

#include <bpf/bpf_endian.h>
#include <bpf/bpf_helpers.h>

#define ROCE_PORT 4791
#define VLAN_HLEN 4
#define IP_FRAGMENT 0x3fff /* more-fragments flag and offset */
#define QPN_COUNT (1 << 24)

/* Each frame has one outcome. The totals are summed when they are read. */
enum outcome {
	PASSED,
	CLASS_SEND,
	CLASS_WRITE,
	CLASS_READ,
	CLASS_ATOMIC,
	CLASS_FLUSH,
	CLASS_RESPONSE,
	CLASS_CNP,
	DROP_TRUNCATED,
	DROP_OPCODE,
	DROP_QP,
	DROP_QUEUE,
	OUTCOMES,
};

struct opcode {
	__u8 outcome; /* its class, or DROP_OPCODE */
	__u8 min_len; /* of the UDP payload: BTH, extension headers and ICRC */
};

/* IPv4 addresses are IPv4-mapped, as in a GID. */
struct address {
	__be32 words[4];
};

/* The first two words of the base transport header. */
struct bth {
	__u8 opcode;
	__u8 flags;
	__be16 pkey;
	__be32 dest_qp;
};

/* The loader fills this from the opcode table that the engine uses. */
const volatile struct opcode opcodes[256];

struct {
	__uint(type, BPF_MAP_TYPE_PERCPU_ARRAY);
	__uint(max_entries, OUTCOMES);
	__type(key, enum outcome);
	__type(value, __u64);
} roced_counters SEC(".maps");

struct {
	__uint(type, BPF_MAP_TYPE_HASH);
	__uint(map_flags, BPF_F_NO_PREALLOC);
	__uint(max_entries, 16384);
	__type(key, struct address);
	__type(value, __u8);
} roced_addresses SEC(".maps");

/* One of those addresses, or 0. Most links have no other, and it spares their packets the hashing. */
volatile __be32 first_ipv4;

/* One bit for each QP number: 2 MiB, and a lookup that the kernel inlines. */
struct {
	__uint(type, BPF_MAP_TYPE_ARRAY);
	__uint(max_entries, QPN_COUNT / 64);
	__type(key, __u32);
	__type(value, __u64);
} roced_qps SEC(".maps");

struct {
	__uint(type, BPF_MAP_TYPE_XSKMAP);
	__uint(max_entries, 1024);
	__type(key, __u32);
	__type(value, __u32);
} roced_sockets SEC(".maps");

static __always_inline int finish(__u32 outcome, int verdict)
{
	__u64 *count = bpf_map_lookup_elem(&roced_counters, &outcome);

	if (count)
		++*count;
	return verdict;
}

static __always_inline int qp_is_live(__u32 qpn)
{
	__u32 index = qpn / 64;
	__u64 *word = bpf_map_lookup_elem(&roced_qps, &index);

	return word && *word >> qpn % 64 & 1;
}

/* load_bth reports whether the frame is as long as its headers say, and holds a BTH. */
static __always_inline int load_bth(struct xdp_md *ctx, const struct udphdr *udp, __u32 udp_offset,
				    int ip_payload, struct bth *bth)
{
	void *end = (void *)(long)ctx->data_end;
	const struct bth *direct = (void *)(udp + 1);

	if (udp_offset + ip_payload > bpf_xdp_get_buff_len(ctx))
		return 0;
	/* A NIC that splits headers puts the BTH in a fragment, out of a pointer's reach. */
	if ((void *)(direct + 1) > end)
		return !bpf_xdp_load_bytes(ctx, udp_offset + sizeof(*udp), bth, sizeof(*bth));
	bth->opcode = direct->opcode;
	bth->dest_qp = direct->dest_qp;
	return 1;
}

/* steer judges a datagram to our RoCE port. The IP header says that it is ip_payload bytes long. */
static __always_inline int steer(struct xdp_md *ctx, const struct udphdr *udp, __u32 udp_offset,
				 int ip_payload)
{
	int udp_len = bpf_ntohs(udp->len);
	struct bth bth = {};

	if (udp_len > ip_payload || udp_len < (int)(sizeof(*udp) + sizeof(bth)) ||
	    !load_bth(ctx, udp, udp_offset, ip_payload, &bth))
		return finish(DROP_TRUNCATED, XDP_DROP);

	const volatile struct opcode *op = &opcodes[bth.opcode];
	__u32 class = op->outcome;

	if (class == DROP_OPCODE)
		return finish(DROP_OPCODE, XDP_DROP);
	if (udp_len < (int)sizeof(struct udphdr) + op->min_len)
		return finish(DROP_TRUNCATED, XDP_DROP);
	if (!qp_is_live(bpf_ntohl(bth.dest_qp) % QPN_COUNT))
		return finish(DROP_QP, XDP_DROP);
	if (bpf_redirect_map(&roced_sockets, ctx->rx_queue_index, XDP_DROP) != XDP_REDIRECT)
		return finish(DROP_QUEUE, XDP_DROP);
	return finish(class, XDP_REDIRECT);
}

SEC("xdp")
int roced_classify(struct xdp_md *ctx)
{
	void *end = (void *)(long)ctx->data_end;
	struct ethhdr *eth = (void *)(long)ctx->data;
	__u32 offset = ETH_HLEN;
	struct address dst;
	struct udphdr *udp;

	if ((void *)eth + ETH_HLEN + VLAN_HLEN > end)
		goto pass;
	if (eth->h_proto == bpf_htons(ETH_P_8021Q)) {
		/* Moved by the tag's length, h_proto is the inner type. */
		eth = (void *)eth + VLAN_HLEN;
		offset += VLAN_HLEN;
		barrier_var(eth); /* or clang may add a register to the pointer */
	}

	if (eth->h_proto == bpf_htons(ETH_P_IP)) {
		struct iphdr *ip = (void *)(eth + 1);

		udp = (void *)(ip + 1);
		if ((void *)(udp + 1) > end || ip->protocol != IPPROTO_UDP ||
		    udp->dest != bpf_htons(ROCE_PORT) || ip->version != 4 || ip->ihl != 5 ||
		    ip->frag_off & bpf_htons(IP_FRAGMENT))
			goto pass;
		dst = (struct address){ { 0, 0, bpf_htonl(0xffff), ip->daddr } };
		if ((!ip->daddr || ip->daddr != first_ipv4) && !bpf_map_lookup_elem(&roced_addresses, &dst))
			goto pass;
		return steer(ctx, udp, offset + sizeof(*ip), bpf_ntohs(ip->tot_len) - (int)sizeof(*ip));
	}
	if (eth->h_proto == bpf_htons(ETH_P_IPV6)) {
		struct ipv6hdr *ip = (void *)(eth + 1);

		udp = (void *)(ip + 1);
		if ((void *)(udp + 1) > end || ip->nexthdr != IPPROTO_UDP ||
		    udp->dest != bpf_htons(ROCE_PORT) || ip->version != 6)
			goto pass;
		dst = *(struct address *)&ip->daddr;
		/* An IPv4-mapped destination would pass for one of our IPv4 addresses. */
		if (!dst.words[0] && !dst.words[1] && dst.words[2] == bpf_htonl(0xffff))
			goto pass;
		if (!bpf_map_lookup_elem(&roced_addresses, &dst))
			goto pass;
		return steer(ctx, udp, offset + sizeof(*ip), bpf_ntohs(ip->payload_len));
	}
pass:
	return finish(PASSED, XDP_PASS);
}

char LICENSE[] SEC("license") = "GPL";
