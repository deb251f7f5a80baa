# The preload library. `make SANITIZE=address,undefined` builds it for a sanitizer.

OUT     ?= ../bin
CFLAGS  ?= -O2 -g
VERSION ?= $(shell ../scripts/version)

SOURCES := $(filter-out heap/%,$(wildcard */*.c))
HEADERS := $(wildcard */*.h)
LIBRARY := $(OUT)/libroced-preload.so
HEAP    := $(OUT)/libroced-heap.so

# The hooks define both spellings of each libc call, so no macro may rename or wrap one.
LANGUAGE := -std=gnu11 -iquote . -D_GNU_SOURCE -U_FORTIFY_SOURCE -U_FILE_OFFSET_BITS -U_TIME_BITS -DRELEASE='"$(VERSION)"'
WARNINGS := -Wall -Wextra -Werror -Wshadow -Wstrict-prototypes -Wformat=2
ifdef SANITIZE
INSTRUMENT := -fsanitize=$(SANITIZE) -fno-sanitize-recover=all -fno-omit-frame-pointer
else
# The libraries link with stubs of the oldest glibc that they run on. A sanitizer's runtime needs this machine's.
FLOOR = $(OUT)/.glibc/libc.so
ON_FLOOR = -L$(dir $(FLOOR)) -Wl,-z,defs
endif

.PHONY: build headers objects tidy

build: $(LIBRARY) $(HEAP)

# -Bsymbolic: one hook calls another directly. Through an earlier interposer, it could come back to itself.
$(LIBRARY): $(SOURCES) $(HEADERS) versions.map Makefile $(FLOOR) | headers
	@mkdir -p $(OUT)
	$(CC) $(CPPFLAGS) $(CFLAGS) $(LANGUAGE) $(WARNINGS) $(INSTRUMENT) -fPIC -fvisibility=hidden \
		-shared -Wl,-Bsymbolic,-z,now,-z,relro,-z,nodelete,--version-script=versions.map \
		'-Wl,--export-dynamic-symbol=roced_needs_glibc*' $(ON_FLOOR) $(LDFLAGS) -o $@ $(SOURCES)

# It has no sanitizer, which would allocate through it.
$(HEAP): $(wildcard heap/*) check/protocol.h util/next.h Makefile $(FLOOR)
	@mkdir -p $(OUT)
	$(CC) $(CPPFLAGS) $(CFLAGS) $(LANGUAGE) $(WARNINGS) -fPIC -fno-builtin \
		-shared -Wl,-z,now,-z,relro,-z,nodelete $(ON_FLOOR) $(LDFLAGS) -o $@ $(wildcard heap/*.c)

$(OUT)/.glibc/libc.so: ../scripts/glibc-floor | headers
	../scripts/glibc-floor $(@D) $(CC) $(CPPFLAGS)

# Only libibverbs's header is needed. The library does not link with it.
headers:
	@echo | $(CC) $(CPPFLAGS) -E -include infiniband/verbs.h - >/dev/null 2>&1 || ../scripts/install-packages build

# One object for each source file, whose symbols show which parts need which.
objects: $(SOURCES:%.c=$(OUT)/%.o)

$(OUT)/%.o: %.c $(HEADERS) | headers
	@mkdir -p $(@D)
	$(CC) $(CPPFLAGS) $(LANGUAGE) $(WARNINGS) -c -o $@ $<

tidy: headers
	clang-tidy --quiet $(wildcard */*.c) -- $(LANGUAGE) $(WARNINGS)
