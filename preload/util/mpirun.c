// A lab gives Open MPI its defaults in variables. mpirun refuses some flags that contradict a variable and passes over
// others, so the lab lists in ROCED_MPI_DEFAULTS which flags are to remove which: "VARIABLE,flag,flag, VARIABLE,flag,".
// A choice of an MCA component counts as the flag "framework:component".

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "util/process.h"

static bool is_launcher(const char *name)
{
	static const char *const launchers[] = {"mpirun", "mpiexec", "orterun", "oshrun"};
	for (size_t i = 0; i < COUNT(launchers); i++)
		if (strncmp(name, launchers[i], strlen(launchers[i])) == 0)
			return true;
	return false;
}

static bool is_program(const char *word)
{
	return strchr(word, '/') && REAL(access)(word, X_OK) == 0;
}

static void remove_defaults(const char *defaults, const char *flag)
{
	char listed[64], variable[128];
	(void)snprintf(listed, sizeof(listed), ",%.*s,", (int)strcspn(flag, "="), flag);
	for (const char *rule = defaults; *rule; rule += strspn(rule, " ")) {
		size_t len = strcspn(rule, " ");
		(void)snprintf(variable, sizeof(variable), "%.*s", (int)strcspn(rule, ","), rule);
		if (memmem(rule, len, listed, strlen(listed)))
			unsetenv(variable);
		rule += len;
	}
}

static void note_component(const char *defaults, const char *framework, const char *component)
{
	char flag[60];
	(void)snprintf(flag, sizeof(flag), "%s:%s", framework, component ? component : "");
	remove_defaults(defaults, flag);
}

// The flags end at the program, which is the first word that can be neither a flag nor a flag's value.
__attribute__((constructor)) static void yield_to_flags(int argc, char **argv)
{
	const char *defaults = getenv("ROCED_MPI_DEFAULTS");
	if (!defaults || !is_launcher(program_invocation_short_name))
		return;
	KEEP_ERRNO;
	note_component(defaults, "pml", getenv("OMPI_MCA_pml"));
	for (int i = 1, values = 0; i < argc; i++) {
		if (argv[i][0] == '-') {
			remove_defaults(defaults, argv[i] + strspn(argv[i], "-"));
			values = strstr(argv[i], "mca") ? 2 : 1;
			if (values == 2 && i + 2 < argc)
				note_component(defaults, argv[i + 1], argv[i + 2]);
		} else if (values-- == 0 || is_program(argv[i])) {
			return;
		}
	}
}
