// MemorySanitizer checks the arguments of libc's calls, but does not see this library's stores.
// These are its own functions, which exist only in a program that is built with it.
#pragma once

#include <stddef.h>

__attribute__((weak, visibility("default"))) void __msan_scoped_disable_interceptor_checks(void);
__attribute__((weak, visibility("default"))) void __msan_scoped_enable_interceptor_checks(void);
__attribute__((weak, visibility("default"))) void __msan_unpoison(const volatile void *start, size_t len);

static inline int msan_pause(void)
{
	if (__msan_scoped_disable_interceptor_checks)
		__msan_scoped_disable_interceptor_checks();
	return 0;
}

static inline void msan_resume(__attribute__((unused)) int *paused)
{
	if (__msan_scoped_enable_interceptor_checks)
		__msan_scoped_enable_interceptor_checks();
}

// Stops the checks until the block ends.
#define UNCHECKED_BY_MSAN __attribute__((cleanup(msan_resume), unused)) int paused = msan_pause()

static inline void msan_note_written(const void *start, size_t len)
{
	if (__msan_unpoison)
		__msan_unpoison(start, len);
}
