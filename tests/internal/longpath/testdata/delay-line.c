// delay-line A B DELAY JITTER LOSS
//
// Carries the frames between two interfaces, whatever they hold, until it is killed. Each takes
// DELAY microseconds, give or take up to JITTER, which reorders them. It loses the fraction LOSS
// at random. Its buffers are larger than any sender's window, so it loses no others.

#define _GNU_SOURCE
#include <arpa/inet.h>
#include <err.h>
#include <errno.h>
#include <linux/if_ether.h>
#include <linux/if_packet.h>
#include <net/if.h>
#include <poll.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/prctl.h>
#include <sys/socket.h>
#include <time.h>

enum {
	TICK_US = 20,
	TICKS = 1 << 16, // that the wheel holds
	FRAMES = 1 << 17,
	BATCH = 64,
	SOCKET_BYTES = 256 << 20,
};

struct frame {
	struct frame *next;
	unsigned length;
	char bytes[ETH_FRAME_LEN];
};

// One direction. Its wheel has a list of frames for each tick.
static struct way {
	int from, to;
	struct {
		struct frame *first, *last;
	} wheel[TICKS];
	int64_t tick; // all before it are sent
	int waiting;
} ways[2];

static struct frame frames[FRAMES], *spare;
static int used;
static double delay, jitter, loss;

static int64_t now_us(void)
{
	struct timespec t;
	clock_gettime(CLOCK_MONOTONIC, &t);
	return t.tv_sec * 1000000 + t.tv_nsec / 1000;
}

static struct frame *take_frame(void)
{
	struct frame *f = spare;
	if (f) {
		spare = f->next;
		return f;
	}
	if (used == FRAMES)
		errx(1, "more than %d frames are on their way", FRAMES);
	return &frames[used++];
}

static void give_frame(struct frame *f)
{
	f->next = spare;
	spare = f;
}

static int open_interface(const char *name)
{
	struct sockaddr_ll address = {.sll_family = AF_PACKET, .sll_protocol = htons(ETH_P_ALL), .sll_ifindex = if_nametoindex(name)};
	int fd = socket(AF_PACKET, SOCK_RAW, 0), on = 1, bytes = SOCKET_BYTES;
	if (fd < 0 || address.sll_ifindex == 0 || setsockopt(fd, SOL_PACKET, PACKET_IGNORE_OUTGOING, &on, sizeof(on)) ||
	    setsockopt(fd, SOL_SOCKET, SO_RCVBUFFORCE, &bytes, sizeof(bytes)) ||
	    setsockopt(fd, SOL_SOCKET, SO_SNDBUFFORCE, &bytes, sizeof(bytes)) || bind(fd, (void *)&address, sizeof(address)))
		err(1, "%s", name);
	return fd;
}

static void enqueue(struct way *w, struct frame *f, int64_t now)
{
	int64_t tick = (now + (int64_t)(delay + jitter * (2 * drand48() - 1))) / TICK_US;
	if (w->waiting++ == 0)
		w->tick = now / TICK_US;
	if (tick < w->tick)
		tick = w->tick;
	if (tick - w->tick >= TICKS)
		errx(1, "the line has fallen too far behind");
	typeof(w->wheel[0]) *list = &w->wheel[tick % TICKS];
	f->next = NULL;
	*(list->first ? &list->last->next : &list->first) = f;
	list->last = f;
}

static void receive(struct way *w)
{
	struct frame *batch[BATCH];
	struct iovec pieces[BATCH];
	struct mmsghdr messages[BATCH];
	for (int i = 0; i < BATCH; i++) {
		batch[i] = take_frame();
		pieces[i] = (struct iovec){batch[i]->bytes, sizeof(batch[i]->bytes)};
		messages[i] = (struct mmsghdr){.msg_hdr = {.msg_iov = &pieces[i], .msg_iovlen = 1}};
	}
	int count = recvmmsg(w->from, messages, BATCH, MSG_DONTWAIT, NULL);
	int64_t now = now_us();
	for (int i = 0; i < BATCH; i++) {
		if (messages[i].msg_hdr.msg_flags & MSG_TRUNC)
			errx(1, "a frame is longer than %d bytes; turn segmentation offload off", ETH_FRAME_LEN);
		batch[i]->length = messages[i].msg_len;
		if (i < count && drand48() >= loss)
			enqueue(w, batch[i], now);
		else
			give_frame(batch[i]);
	}
}

// Returns the first frame that is due by a tick, or NULL.
static struct frame *dequeue(struct way *w, int64_t tick)
{
	while (w->waiting > 0 && w->tick < tick && !w->wheel[w->tick % TICKS].first)
		w->tick++;
	struct frame *f = w->wheel[w->tick % TICKS].first;
	if (f) {
		w->wheel[w->tick % TICKS].first = f->next;
		w->waiting--;
	}
	return f;
}

static void transmit(struct way *w)
{
	struct iovec pieces[BATCH];
	struct mmsghdr messages[BATCH];
	int64_t tick = now_us() / TICK_US;
	int count = 0;
	for (struct frame *f; count < BATCH && (f = dequeue(w, tick)); count++) {
		pieces[count] = (struct iovec){f->bytes, f->length};
		messages[count] = (struct mmsghdr){.msg_hdr = {.msg_iov = &pieces[count], .msg_iovlen = 1}};
		give_frame(f); // nothing takes it before it is sent
	}
	for (int done = 0; done < count;) {
		int sent = sendmmsg(w->to, messages + done, count - done, 0);
		if (sent < 0 && errno != ENOBUFS) // a queue beyond the line has dropped one
			err(1, "send");
		done += sent < 0 ? 1 : sent;
	}
}

// Returns the microseconds until a frame is due, or at most the given wait.
static int64_t until_due(const struct way *w, int64_t wait)
{
	int64_t now = now_us();
	for (int64_t tick = w->tick; w->waiting > 0 && tick * TICK_US < now + wait; tick++)
		if (w->wheel[tick % TICKS].first)
			return tick * TICK_US > now ? tick * TICK_US - now : 0;
	return wait;
}

int main(int argc, char **argv)
{
	if (argc != 6)
		errx(2, "usage: delay-line A B DELAY JITTER LOSS");
	ways[0].from = ways[1].to = open_interface(argv[1]);
	ways[1].from = ways[0].to = open_interface(argv[2]);
	delay = strtod(argv[3], NULL);
	jitter = strtod(argv[4], NULL);
	loss = strtod(argv[5], NULL);
	prctl(PR_SET_TIMERSLACK, 1000);
	puts("ready");
	fflush(stdout);
	for (;;) {
		struct pollfd fds[2] = {{.fd = ways[0].from, .events = POLLIN}, {.fd = ways[1].from, .events = POLLIN}};
		struct timespec wait = {.tv_nsec = 1000 * until_due(&ways[0], until_due(&ways[1], 10000))};
		ppoll(fds, 2, &wait, NULL);
		for (int i = 0; i < 2; i++) {
			if (fds[i].revents)
				receive(&ways[i]);
			transmit(&ways[i]);
		}
	}
}
