package cause

import (
	"errors"
	"fmt"
	"syscall"
)

// Errorf makes a cause of a kind that has only a text.
func Errorf(kind Kind, errno syscall.Errno, format string, args ...any) error {
	return &Cause{Kind: kind, Errno: errno, Text: fmt.Sprintf(format, args...)}
}

// Busy refuses to destroy or change an object that has users.
func Busy(object, users string, count int) error {
	return &Cause{Kind: InUse, Errno: syscall.EBUSY, Op: object, Names: users, Got: uint64(count)}
}

// CheckSize refuses a size that is outside its limits.
func CheckSize(name string, value, low, high int) error {
	if value >= low && value <= high {
		return nil
	}
	return &Cause{Kind: BadSize, Errno: syscall.EINVAL, Names: name, Got: uint64(value), Allowed: Range{uint64(low), uint64(high - low + 1)}}
}

var errnoKinds = map[syscall.Errno]Kind{
	syscall.EINVAL: BadArgument, syscall.EBADF: BadArgument, syscall.EOPNOTSUPP: Unsupported, syscall.EPERM: NotPermitted,
	syscall.ENOMEM: LimitReached, syscall.EMFILE: LimitReached, syscall.ENFILE: LimitReached, syscall.ENOBUFS: LimitReached,
	syscall.ENOSYS: Unsupported, syscall.EPROTONOSUPPORT: Unsupported, syscall.EACCES: NotPermitted, syscall.ENOENT: BadArgument,
	syscall.EBUSY: InUse, syscall.EADDRINUSE: InUse, syscall.EFAULT: NotMapped,
	syscall.EADDRNOTAVAIL: BadAddress, syscall.EAFNOSUPPORT: BadAddress, syscall.ENETUNREACH: BadAddress, syscall.EHOSTUNREACH: BadAddress,
}

// Classify gives a refusal that has no cause the one that its errno stands for, if any.
func Classify(err error) error {
	errno, _ := errors.AsType[syscall.Errno](err)
	if kind := errnoKinds[errno]; kind != "" && !errors.As(err, new(*Cause)) {
		return &Cause{Kind: kind, Errno: errno, Text: err.Error()}
	}
	return err
}
