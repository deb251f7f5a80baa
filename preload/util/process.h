// What every part of the library takes from its process. README.md says how the parts fit together.
#pragma once

#include <errno.h>
#include <stdbool.h>
#include <stdint.h>
#include <sys/stat.h>
#include <sys/syscall.h>
#include <sys/types.h>
#include <unistd.h>

_Static_assert(sizeof(void *) == 8, "the hooks take each 64-bit call for its plain twin");

#define HOOK __attribute__((visibility("default")))
// Exports a hook under a second name, such as the one that programs built with large-file
// support call. The assembler does it, because the C types of the two differ.
#define TWIN(name, hook) __asm__(".globl " #name "\n.type " #name ", %function\n.set " #name ", " #hook)
#define MUSL_NOTICE "roced_needs_glibc_but_this_program_uses_musl@ROCED"
#define COUNT(array) (sizeof(array) / sizeof((array)[0]))
// The library is loaded with the program, so a thread reaches its variables without a call.
#define PER_THREAD _Thread_local __attribute__((tls_model("initial-exec")))

// The calls that the hooks pass on to. They are looked up when the library loads, since dlsym is
// not safe everywhere that they are; REAL covers a call that comes even earlier. The library makes
// and closes its own descriptors through them alone, so that a sanitizer sees both or neither.
#define REAL_CALLS(X)                                                                              \
	X(open) X(openat) X(fopen) X(freopen) X(access) X(eaccess) X(faccessat) X(pathconf)        \
	X(readlink) X(readlinkat) X(realpath) X(canonicalize_file_name) X(inotify_add_watch)       \
	X(getxattr) X(lgetxattr) X(listxattr) X(llistxattr) X(statfs) X(statvfs)                   \
	X(stat) X(lstat) X(fstat) X(fstatat) X(statx) X(chdir) X(fchdir) X(getcwd) X(chroot)       \
	X(get_current_dir_name) X(opendir) X(readdir) X(rewinddir) X(seekdir) X(closedir)          \
	X(scandir) X(scandirat) X(glob) X(ftw) X(fts_open) X(fts_read) X(fts_children)             \
	X(recv) X(recvfrom)                                                                        \
	X(socket) X(connect) X(send) X(sendto) X(sendmsg) X(recvmsg) X(read) X(pread) X(write)     \
	X(ioctl) X(close) X(fclose) X(close_range) X(closefrom) X(dup) X(dup2) X(dup3) X(fcntl)    \
	X(munmap) X(mprotect) X(mremap) X(syscall) X(writev) X(epoll_ctl) X(epoll_wait)           \
	X(epoll_pwait) X(epoll_create) X(epoll_create1) X(pthread_mutex_init) X(mmap) X(madvise)  \
	X(pkey_mprotect) X(brk) X(sbrk) X(shmat) X(shmdt) X(socketpair)
#define REAL_ENUM(name) REAL_##name,
enum real_call { REAL_CALLS(REAL_ENUM) REAL_COUNT };
void *real_call(enum real_call call);
#define REAL(name) ((__typeof__(&(name)))real_call(REAL_##name))
// A system call that no hook sees, whether this library's or another's.
#define SYSCALL(name, ...) REAL(syscall)(SYS_##name, __VA_ARGS__)

static inline void restore_errno(const int *saved)
{
	errno = *saved;
}

// Gives errno its present value again when the block ends.
#define KEEP_ERRNO __attribute__((cleanup(restore_errno), unused)) const int kept_errno = errno

static inline uintptr_t page_floor(uintptr_t addr)
{
	return addr & -(uintptr_t)getpagesize();
}

static inline uintptr_t page_ceiling(uintptr_t addr)
{
	return page_floor(addr + getpagesize() - 1);
}

// Gives a result the form that libc's callers expect.
static inline ssize_t libc_result(ssize_t result)
{
	if (result >= 0)
		return result;
	errno = (int)-result;
	return -1;
}

void __chk_fail(void) __attribute__((noreturn));

// What the fortified spelling of a call adds.
static inline void check_room(size_t len, size_t room)
{
	if (len > room)
		__chk_fail();
}

// Copies one of roced's variables, and reports whether it is set. A process in a lab finds them even after its environment was cleared.
bool setting(const char *variable, char *value, size_t room);
const struct settings {
	char run_dir[256];
	bool debugging, sharing_pages;
	uint64_t trace_token;
} *settings(void);
bool single_threaded(void);
uint64_t now_ns(void); // monotonic
// Tells the user what an errno cannot. Only the first few lines of a process are printed.
__attribute__((format(printf, 1, 2))) void notice(const char *format, ...);
