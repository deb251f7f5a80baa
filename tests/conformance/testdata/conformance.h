// The frame of the conformance suite. Each C file in this folder includes it, and is one program.
//
//	PROGRAM             lists its cases
//	PROGRAM roced CASE  runs one, and prints "ok CASE" if it holds
//	PROGRAM rxe CASE    the same on kernel rxe, with a line for each difference that it confirms
//
// A case runs as root, on a host with one device. Its interface eth0 has OWN_IPV4, at GID_INDEX,
// and OWN_IPV6. Nobody has ABSENT_IPV4, and there is no route to UNROUTED_IPV4.
#pragma once

#include "../../stock/testdata/check.h"

#define OWN_IPV4 "192.0.2.1"
#define OWN_IPV6 "2001:db8::1"
#define ABSENT_IPV4 "192.0.2.99"
#define UNROUTED_IPV4 "203.0.113.1"

enum {
	// Bounds a wait for something that must come. It is sized for an emulated guest on a busy machine.
	PATIENCE_MS = 30000,
	CASE_SECONDS = 90,
};

// CASE(name) { ... } declares a case. One that would crash or hang the kernel is written
// CASE(name, .harms_rxe = "how"), and is not run there.
#define CASE(case_name, ...) \
	static void case_##case_name(void); \
	__attribute__((constructor)) static void add_##case_name(void) \
	{ \
		static struct test_case c = {.name = #case_name, .run = case_##case_name, __VA_ARGS__}; \
		*end_of_cases = &c; \
		end_of_cases = &c.next; \
	} \
	static void case_##case_name(void)

// EQUAL is MUST for integers, and shows both when it fails.
#define EQUAL(got, want) must_equal(__FILE__, __LINE__, #got, (long long)(got), (long long)(want))

// DIFFERS is EQUAL where kernel rxe gives another value, which it then must give.
// It yields true on roced, so "if (!DIFFERS(...)) return;" ends a case that rxe cannot go on with.
#define DIFFERS(got, want, rxe_gives, reason) \
	differs(__FILE__, __LINE__, #got, (long long)(got), (long long)(want), (long long)(rxe_gives), reason)

// ERRNO_OF gives the errno of a call that fails by returning -1, and 0 if it succeeds.
#define ERRNO_OF(call) ((call) == -1 ? errno : 0)

struct test_case {
	const char *name;
	void (*run)(void);
	const char *harms_rxe;
	struct test_case *next;
};

static struct test_case *all_cases, **end_of_cases = &all_cases;
static bool on_kernel_rxe;

static inline void must_equal(const char *file, int line, const char *what, long long got, long long want)
{
	if (got == want)
		return;
	fprintf(stderr, "%s:%d: %s is %lld, want %lld (errno: %s)\n", file, line, what, got, want, strerror(errno));
	_exit(1);
}

static inline bool differs(const char *file, int line, const char *what, long long got, long long want, long long rxe_gives,
			   const char *reason)
{
	if (want == rxe_gives)
		fail(file, line, "the two values of a difference differ");
	if (on_kernel_rxe && got == want)
		fprintf(stderr, "%s:%d: rxe no longer differs: %s\n", file, line, reason);
	must_equal(file, line, what, got, on_kernel_rxe ? rxe_gives : want);
	if (on_kernel_rxe)
		printf("differs: %s\n", reason);
	return !on_kernel_rxe;
}

int main(int argc, char **argv)
{
	setlinebuf(stdout);
	if (argc == 1) {
		for (const struct test_case *c = all_cases; c; c = c->next)
			puts(c->name);
		return 0;
	}
	MUST(argc == 3 && (strcmp(argv[1], "roced") == 0 || strcmp(argv[1], "rxe") == 0));
	on_kernel_rxe = strcmp(argv[1], "rxe") == 0;
	const struct test_case *c = all_cases;
	while (c && strcmp(c->name, argv[2]) != 0)
		c = c->next;
	MUST(c);
	alarm(CASE_SECONDS);
	if (on_kernel_rxe && c->harms_rxe)
		printf("differs: not run: %s\n", c->harms_rxe);
	else
		c->run();
	printf("ok %s\n", c->name);
	return 0;
}
