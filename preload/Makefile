# The preload library. `make SANITIZE=address,undefined` builds it for a sanitizer.

OUT    ?= ../bin
CFLAGS ?= -O2 -g

SOURCES := $(wildcard *.c)
LIBRARY := $(OUT)/libroced-preload.so

# The hooks define both spellings of each libc call, so no macro may rename or wrap one.
LANGUAGE := -std=gnu11 -D_GNU_SOURCE -U_FORTIFY_SOURCE -U_FILE_OFFSET_BITS -U_TIME_BITS
WARNINGS := -Wall -Wextra -Werror -Wshadow -Wstrict-prototypes -Wformat=2
ifdef SANITIZE
INSTRUMENT := -fsanitize=$(SANITIZE) -fno-sanitize-recover=all -fno-omit-frame-pointer
endif

.PHONY: build tidy

build: $(LIBRARY)

# -Bsymbolic: one hook calls another directly. Through an earlier interposer, it could come back to itself.
$(LIBRARY): $(SOURCES) $(wildcard *.h) Makefile
	@mkdir -p $(OUT)
	$(CC) $(CPPFLAGS) $(CFLAGS) $(LANGUAGE) $(WARNINGS) $(INSTRUMENT) -fPIC -fvisibility=hidden \
		-shared -Wl,-Bsymbolic,-z,now,-z,relro,-z,nodelete $(LDFLAGS) -o $@ $(SOURCES)

tidy:
	clang-tidy --quiet $(SOURCES) -- $(LANGUAGE) $(WARNINGS)
