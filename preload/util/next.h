// Finds the function that a hook stands before.
#pragma once

#include <dlfcn.h>

// Up to glibc 2.33, dlsym calls calloc, so an allocator that reached a hook as it starts would wait for itself.
// Those releases, and no others, export the part of dlsym that does not. It ends the process if the name is unknown.
__attribute__((weak, visibility("default"))) void *_dl_sym(void *handle, const char *name, void *caller);

static inline void *find_next(const char *name)
{
	return _dl_sym ? _dl_sym(RTLD_NEXT, name, (void *)find_next) : dlsym(RTLD_NEXT, name);
}
