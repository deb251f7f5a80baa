// The calls of REAL_CALLS that some glibc before 2.34 lacks. Only process.c includes this.
#pragma once

#include <fcntl.h>
#include <limits.h>
#include <string.h>

#include "util/next.h"
#include "util/process.h"

// The kernel's struct stat is glibc's on both processors.
static int own_fstatat(int dir, const char *name, struct stat *st, int flags)
{
	return (int)SYSCALL(newfstatat, dir, name, st, flags);
}

static int own_stat(const char *name, struct stat *st)
{
	return own_fstatat(AT_FDCWD, name, st, 0);
}

static int own_lstat(const char *name, struct stat *st)
{
	return own_fstatat(AT_FDCWD, name, st, AT_SYMLINK_NOFOLLOW);
}

static int own_fstat(int fd, struct stat *st)
{
	return (int)SYSCALL(fstat, fd, st);
}

static int own_statx(int dir, const char *name, int flags, unsigned mask, struct statx *st)
{
	return (int)SYSCALL(statx, dir, name, flags, mask, st);
}

static int own_close_range(unsigned first, unsigned last, int flags)
{
	return (int)SYSCALL(close_range, first, last, flags);
}

static void own_closefrom(int first)
{
	if (own_close_range(first, UINT_MAX, 0) < 0)
		for (int fd = first, end = getdtablesize(); fd < end; fd++)
			SYSCALL(close, fd);
}

// Returns NULL unless the process has such a glibc and the call is one of these.
static void *old_glibc_stand_in(const char *name)
{
	static const struct {
		const char *name;
		void *function;
	} stand_ins[] = {
		{"stat", own_stat},   {"lstat", own_lstat},		{"fstat", own_fstat},	      {"fstatat", own_fstatat},
		{"statx", own_statx}, {"close_range", own_close_range}, {"closefrom", own_closefrom},
	};
	for (size_t i = 0; _dl_sym && i < COUNT(stand_ins); i++)
		if (strcmp(name, stand_ins[i].name) == 0)
			return stand_ins[i].function;
	return NULL;
}
