// The most that a daemon can move between the private memory of two programs, with no protocol at all:
// it reads from one with process_vm_readv, and writes to the other with process_vm_writev.
#define _GNU_SOURCE
#include <err.h>
#include <stdio.h>
#include <string.h>
#include <sys/uio.h>
#include <sys/wait.h>
#include <time.h>
#include <unistd.h>

enum { BLOCK = 256 << 10, BLOCKS = 10000 };

static _Alignas(4096) char memory[BLOCK], stage[BLOCK];

static double now(void)
{
	struct timespec t;
	clock_gettime(CLOCK_MONOTONIC, &t);
	return t.tv_sec + t.tv_nsec / 1e9;
}

// A program touches its memory, says so, and sleeps until the parent closes its end of the second pipe.
static pid_t start_program(const int ready[2], const int done[2])
{
	char byte;
	pid_t pid = fork();
	if (pid == 0) {
		close(done[1]);
		memset(memory, 1, sizeof memory);
		_exit(write(ready[1], memory, 1) != 1 || read(done[0], &byte, 1) != 0);
	}
	if (pid < 0 || read(ready[0], &byte, 1) != 1)
		err(1, "start a program");
	return pid;
}

int main(void)
{
	int ready[2], done[2];
	if (pipe(ready) != 0 || pipe(done) != 0)
		err(1, "pipe");
	pid_t from = start_program(ready, done), to = start_program(ready, done);
	struct iovec here = {stage, BLOCK}, there = {memory, BLOCK};
	double start = now();
	for (int i = 0; i < BLOCKS; i++)
		if (process_vm_readv(from, &here, 1, &there, 1, 0) != BLOCK || process_vm_writev(to, &here, 1, &there, 1, 0) != BLOCK)
			err(1, "copy");
	printf("two_copies_bw %.1f Gbit/s\n", 8e-9 * BLOCK * BLOCKS / (now() - start));
	close(done[1]);
	while (wait(NULL) > 0) {
	}
	return 0;
}
