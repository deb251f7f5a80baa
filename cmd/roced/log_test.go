package main

import (
	"context"
	"errors"
	"path/filepath"
	"testing"

	"golang.org/x/sys/unix"

	"github.com/roced/roced/internal/admin"
	"github.com/roced/roced/tests/testnet"
)

func TestMain(m *testing.M) { testnet.Main(m) }

func TestServesAndStopsWithAFullLogPipe(t *testing.T) {
	pipe := filepath.Join(testnet.Dir(t), "log")
	testnet.Check(t, unix.Mkfifo(pipe, 0o600))
	fd, err := unix.Open(pipe, unix.O_RDWR|unix.O_NONBLOCK|unix.O_CLOEXEC, 0)
	testnet.Check(t, err)
	defer unix.Close(fd)
	for err == nil {
		_, err = unix.Write(fd, make([]byte, 4096))
	}

	host, _ := testnet.Pair(t, testnet.Link{})
	node := host.Roced("2>" + pipe)
	ctx, cancel := context.WithTimeout(t.Context(), testnet.Patience)
	defer cancel()
	for range logQueueLen + 10 { // each of these is logged
		if _, err := node.Admin.KillQP(ctx, admin.Filter{QPN: 2}); !errors.As(err, new(*admin.Error)) {
			t.Fatalf("got %v, want the daemon's refusal", err)
		}
	}
	node.Stop()
}
