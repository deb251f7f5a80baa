// Has no libibverbs of its own. It loads a plug-in in a local scope, calls the named function of
// it, and prints the library that posts for the context which that returns.

#define _GNU_SOURCE
#include <dlfcn.h>
#include <infiniband/verbs.h>
#include <stdio.h>

int main(int, char **argv)
{
	if (dlsym(RTLD_DEFAULT, "ibv_open_device")) {
		puts("the preload library passes for libibverbs");
		return 1;
	}
	void *plugin = dlopen(argv[1], RTLD_NOW | RTLD_LOCAL);
	struct ibv_context *(*open_first)(void) = plugin ? dlsym(plugin, argv[2]) : NULL;
	struct ibv_context *context = open_first ? open_first() : NULL;
	const char *error = dlerror();
	Dl_info poster;
	if (error || !context || !dladdr(context->ops.post_send, &poster)) {
		printf("no context: %s\n", error ? error : "the plug-in failed");
		return 1;
	}
	printf("posts by %s\n", poster.dli_fname);
	return 0;
}
