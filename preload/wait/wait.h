#pragma once

#include "queues/doorbell.h"

// The thread has posted a receive, armed a CQ or taken a completion, so it is not merely spinning.
void yield_note_progress(void);
// The thread has posted sends, and that queue now holds about this many bytes. Reports whether it has done so
// several times since its last poll.
bool yield_note_sends(uint64_t bytes);
void yield_note_poll(void);
// The thread has found a CQ empty. empty_round belongs to that CQ, and starts as 0. Reports whether
// the thread has begun to wait, and so may have woken a worker or given up its core. The CQ is then worth another look.
bool yield_on_empty(const struct bells *bells, _Atomic uint64_t *empty_round);
// Gives up the core in whichever way lets a worker run.
void yield_to_worker(const struct bells *bells);
// The thread would sleep for an event, which costs more than a short wait. Reports whether it should only look.
// Before each look but the first, it gives up its core. since starts as 0 for each wait.
bool yield_before_sleep(const struct bells *bells, uint64_t *since);

// Is sched_yield, and notices a crowded machine.
void yield_core(void);
// Reports whether a thread that has been waiting since then should yield and look again, rather than sleep.
bool yield_may_look(uint64_t since);
