//go:build cgo

package hardware

/*
#cgo LDFLAGS: -ldl
#cgo nocallback roced_call
#include <dlfcn.h>
#include <errno.h>
#include <stdint.h>
#include <stdlib.h>

struct roced_result { uintptr_t value; int error; };

// Every function that we call takes integers and pointers only, at most six, and
// those travel in the same registers whatever the prototype says.
static struct roced_result roced_call(uintptr_t fn, uintptr_t a, uintptr_t b, uintptr_t c,
				      uintptr_t d, uintptr_t e, uintptr_t f)
{
	typedef uintptr_t (*any)(uintptr_t, uintptr_t, uintptr_t, uintptr_t, uintptr_t, uintptr_t);
	struct roced_result r;

	errno = 0;
	r.value = ((any)fn)(a, b, c, d, e, f);
	r.error = errno;
	return r;
}
*/
import "C"

import (
	"errors"
	"fmt"
	"runtime"
	"syscall"
	"unsafe"
)

// load opens a shared library for good, and looks up its functions.
func load(library string, symbols map[string]*function) error {
	runtime.LockOSThread() // for dlerror
	defer runtime.UnlockOSThread()
	path := C.CString(library)
	defer C.free(unsafe.Pointer(path))
	handle := C.dlopen(path, C.RTLD_NOW)
	if handle == nil {
		return fmt.Errorf("hardware needs rdma-core's libraries; install them: %w", errors.New(C.GoString(C.dlerror())))
	}
	for name, fn := range symbols {
		symbol := C.CString(name)
		*fn = function(C.dlsym(handle, symbol))
		C.free(unsafe.Pointer(symbol))
		if *fn == 0 {
			return fmt.Errorf("%s has no %s; hardware needs rdma-core 32 or later", library, name)
		}
	}
	return nil
}

func (f function) invoke(args []uintptr) (uintptr, syscall.Errno) {
	var a [6]uintptr
	copy(a[:], args)
	r := C.roced_call(C.uintptr_t(f), C.uintptr_t(a[0]), C.uintptr_t(a[1]), C.uintptr_t(a[2]),
		C.uintptr_t(a[3]), C.uintptr_t(a[4]), C.uintptr_t(a[5]))
	return uintptr(r.value), syscall.Errno(r.error)
}
