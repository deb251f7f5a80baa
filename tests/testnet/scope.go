package testnet

import (
	"log"
	"runtime"
)

// A scope stands in for a test.
type scope struct {
	cleanups []func()
	failed   bool
}

func (*scope) Helper()                         {}
func (*scope) Logf(format string, args ...any) { log.Printf(format, args...) }
func (s *scope) Cleanup(f func())              { s.cleanups = append(s.cleanups, f) }
func (s *scope) Failed() bool                  { return s.failed }

func (s *scope) Errorf(format string, args ...any) {
	s.failed = true
	s.Logf(format, args...)
}

func (s *scope) Fatalf(format string, args ...any) {
	s.Errorf(format, args...)
	runtime.Goexit()
}

// Within runs f as if it were a test, cleans up after it, and reports whether all went well.
// It serves programs that are not tests, and loops too long for a subtest in each turn.
func Within(f func(T)) bool {
	s := new(scope)
	survive := func(f func()) {
		done := make(chan struct{})
		go func() {
			defer close(done)
			f()
		}()
		<-done
	}
	survive(func() { f(s) })
	for len(s.cleanups) > 0 {
		last := s.cleanups[len(s.cleanups)-1]
		s.cleanups = s.cleanups[:len(s.cleanups)-1]
		survive(last)
	}
	return !s.failed
}
