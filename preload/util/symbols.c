// Finds the functions of libibverbs, with which the library does not link.

#include "util/symbols.h"

#include <dlfcn.h>
#include <limits.h>
#include <link.h>
#include <stdio.h>
#include <string.h>

// Looks in a loaded library, and in those that it needs.
static void *look_in(const char *library, const char *name, const void *hook)
{
	void *handle = dlopen(library, RTLD_LAZY | RTLD_NOLOAD);
	if (!handle)
		return NULL;
	void *found = dlvsym(handle, name, VERBS_VERSION);
	dlclose(handle);
	return found == hook ? NULL : found;
}

static int copy_libibverbs_path(struct dl_phdr_info *library, __attribute__((unused)) size_t size, void *path)
{
	const char *name = basename(library->dlpi_name);
	if (strncmp(name, "libibverbs", strlen("libibverbs")) != 0)
		return 0;
	(void)snprintf(path, PATH_MAX, "%s", library->dlpi_name);
	return 1;
}

// Finds what the loader would have given the caller. A plug-in or a Python module has libibverbs
// in a scope of its own, perhaps under another name. After a tail call the caller is unknown, and
// any libibverbs has to do. The answer is not kept, because a plug-in can be unloaded.
void *real_verb(const char *name, const void *hook, const void *caller)
{
	void *found = dlvsym(RTLD_NEXT, name, VERBS_VERSION);
	if (found)
		return found;
	Dl_info info;
	if (dladdr(caller, &info))
		found = look_in(info.dli_fname, name, hook);
	char path[PATH_MAX];
	if (!found && dl_iterate_phdr(copy_libibverbs_path, path))
		found = look_in(path, name, hook);
	dlerror(); // the failed lookups are not the program's
	return found;
}
