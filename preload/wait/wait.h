#pragma once

#include "queues/doorbell.h"

// When a thread last found a CQ empty. It starts as zeros.
struct empty_mark {
	_Atomic uint64_t round;
	_Atomic uint32_t news;
};

// The thread has posted, armed a CQ or taken a completion, so it is not merely waiting.
void wait_note_progress(void);
// The thread has found a CQ empty. Reports whether it has waited, so that the CQ is worth another look.
bool wait_on_empty(const struct bells *bells, struct empty_mark *mark);
// Reports whether a worker is awake and yielding works, so that news may come sooner than a sleeper wakes.
bool wait_may_spin(const struct bells *bells);
// Yields, and reports whether that has worked.
bool wait_yield(const struct bells *bells);
