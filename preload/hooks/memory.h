#pragma once

#include <stdbool.h>

// A call that may take pages from the process.
struct memory_call {
	long number; // of the system call, or SYS_SBRK
	long a[6];
	void *function; // that takes these arguments. If it is NULL, the call goes to the kernel
	bool from_program; // and so not from inside libc's allocator, where the checker must not run
};

enum { SYS_SBRK = -2 };

// Makes any call, and sees to it that regions keep their pages.
long memory_call(const struct memory_call *call);
