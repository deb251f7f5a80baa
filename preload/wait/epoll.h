#pragma once

#include <stdbool.h>
#include <stdint.h>
#include <sys/epoll.h>

#include "queues/doorbell.h"

// A CQ's part in quiet events.
struct quiet_cq {
	struct quiet_channel *_Atomic channel; // while that lists it
	uint32_t taken;			       // events that the daemon has not counted
};

// A completion channel's part. One of its CQs at a time can be quiet.
struct quiet_channel {
	struct bells *bells;
	struct listener *_Atomic listener; // the first epoll set that it was added to
	struct epoll_event interest;
	bool watched; // it is in that set and no other, in a way that the library can imitate
	bool shared;

	struct quiet_cq *cq; // NULL unless the listener lists the channel
	uint64_t cq_name;
	_Atomic uint32_t *arm;
	unsigned armed_at; // by the listener's count of waits
	bool reported;
	unsigned loud_arms;
};

// Follows an epoll_ctl that succeeded.
void quiet_note_epoll(struct quiet_channel *channel, int epoll_fd, int operation, const struct epoll_event *event);
// Returns the bits to add to the arming of a CQ.
uint32_t quiet_arming(struct quiet_channel *channel, struct quiet_cq *cq, uint64_t cq_name, uint32_t handle);
// Gives the channel's quiet event. If there is none, the next comes through fd.
bool quiet_take(struct quiet_channel *channel, int fd, uint64_t *cq_name);
void quiet_forget_cq(struct quiet_cq *cq);
void quiet_forget_channel(struct quiet_channel *channel);

bool quiet_listens(int epoll_fd);
// Is epoll_pwait.
int quiet_wait(int epoll_fd, struct epoll_event *events, int room, int timeout, const sigset_t *mask);
