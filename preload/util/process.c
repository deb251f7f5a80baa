// What the library takes from its process: libc's calls, the environment and standard error.

#include "util/process.h"

#include <fcntl.h>
#include <pthread.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/syscall.h>
#include <time.h>

#include "daemon/protocol.h"
#include "util/next.h"
#include "util/old_glibc.h"

enum { MAX_NOTICES = 10 };

#define REAL_NAME(name) #name,
static const char *const real_names[] = {REAL_CALLS(REAL_NAME)};
static void *_Atomic real_calls[REAL_COUNT];

// Copied, because programs clear their environment or write their title over it.
static struct settings copied;

void *real_call(enum real_call call)
{
	void *function = atomic_load_explicit(&real_calls[call], memory_order_relaxed);
	if (!function) {
		function = old_glibc_stand_in(real_names[call]) ?: find_next(real_names[call]);
		atomic_store_explicit(&real_calls[call], function, memory_order_relaxed);
	}
	return function;
}

bool setting(const char *variable, char *value, size_t room)
{
	// In a lab the library is loaded into setuid programs too, which must not believe their callers.
	const char *given = secure_getenv(variable);
	if (given && *given)
		return snprintf(value, room, "%s", given) > 0;
	KEEP_ERRNO;
	char link[64];
	(void)snprintf(link, sizeof(link), LAB_SETTINGS_DIR "/%s", variable);
	memset(value, 0, room);
	return SYSCALL(readlinkat, AT_FDCWD, link, value, room - 1) > 0;
}

static bool enabled(const char *variable)
{
	char value[3];
	return setting(variable, value, sizeof(value)) && strcmp(value, "0") != 0;
}

static void read_settings(void)
{
	// A name that is cut here is far too long for a socket, and is reported as that.
	if (!setting(RUN_DIR_ENV, copied.run_dir, sizeof(copied.run_dir)))
		memcpy(copied.run_dir, DEFAULT_RUN_DIR, sizeof(DEFAULT_RUN_DIR));
	char token[24];
	if (setting(TRACE_ENV, token, sizeof(token)))
		copied.trace_token = strtoull(token, NULL, 10);
	copied.debugging = enabled("ROCED_DEBUG");
	copied.sharing_pages = enabled("ROCED_SHARE_PAGES");
}

const struct settings *settings(void)
{
	static pthread_once_t once = PTHREAD_ONCE_INIT;
	pthread_once(&once, read_settings);
	return &copied;
}

__attribute__((constructor)) static void load(void)
{
	KEEP_ERRNO;
	for (int call = 0; call < REAL_COUNT; call++)
		real_call(call);
	settings();
}

void notice(const char *format, ...)
{
	static _Atomic unsigned printed;
	if (!settings()->debugging && (printed >= MAX_NOTICES || atomic_fetch_add(&printed, 1) >= MAX_NOTICES))
		return;

	KEEP_ERRNO;
	char line[1024] = "roced: ";
	size_t len = strlen(line);
	va_list args;
	va_start(args, format);
	(void)vsnprintf(line + len, sizeof(line) - len, format, args);
	va_end(args);
	for (; line[len]; len++)
		if ((unsigned char)line[len] < ' ' || line[len] == 0x7f)
			line[len] = '?';
	line[len++] = '\n';
	REAL(write)(STDERR_FILENO, line, len);
}

uint64_t now_ns(void)
{
	struct timespec now;
	clock_gettime(CLOCK_MONOTONIC, &now);
	return now.tv_sec * UINT64_C(1000000000) + now.tv_nsec;
}

bool single_threaded(void)
{
	KEEP_ERRNO;
	struct stat st; // a directory has two links of its own, and here one for each thread
	return REAL(stat)("/proc/self/task", &st) == 0 && st.st_nlink - 2 == 1;
}

// See musl_notice in hooks/process.c.
HOOK void musl_hook(void) {}
__asm__(".symver musl_hook, " MUSL_NOTICE);
