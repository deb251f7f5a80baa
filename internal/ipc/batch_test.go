package ipc

import (
	"bytes"
	"encoding/binary"
	"errors"
	"fmt"
	"os"
	"runtime"
	"slices"
	"strings"
	"sync"
	"testing"

	"golang.org/x/sys/unix"

	"github.com/roced/roced/internal/abi"
)

func batchOf(commands ...[]byte) []byte {
	msg := binary.NativeEndian.AppendUint32(nil, uint32(abi.CmdBatch))
	for _, command := range commands {
		msg = appendPart(msg, command)
	}
	return msg
}

// echo refuses a command that starts with "no", and answers "long" at length.
func echo(command []byte) ([]byte, error) {
	switch {
	case bytes.HasPrefix(command, []byte("no")):
		return nil, abi.Errorf(unix.EPERM, "%s", strings.Repeat(string(command), 1000))
	case string(command) == "long":
		return make([]byte, maxPartReplyBytes), nil
	}
	return command, nil
}

func TestBatchAnswersEachCommand(t *testing.T) {
	data, err := Answer(batchOf([]byte("one"), []byte("no"), []byte("long"), nil, []byte("two")), echo)
	replies, splitErr := splitParts(nil, data)
	if err != nil || splitErr != nil || len(replies) != 5 {
		t.Fatalf("%d replies: %v, %v", len(replies), err, splitErr)
	}
	for i, want := range []struct {
		data string
		err  error
	}{{"one", nil}, {"", unix.EPERM}, {"", unix.EMSGSIZE}, {"", nil}, {"two", nil}} {
		if data, err := ParseReply(replies[i]); string(data) != want.data || !errors.Is(err, want.err) {
			t.Errorf("reply %d is %q, %v; want %v", i, data, err, want)
		}
	}
}

func TestBadBatchRunsNothing(t *testing.T) {
	good := batchOf([]byte("one"), []byte("two"))
	for errno, messages := range map[unix.Errno][][]byte{
		unix.EINVAL: {good[:len(good)-1], append(slices.Clone(good), 0), append(slices.Clone(good), 0xff, 0xff, 0xff, 0xff)},
		unix.E2BIG:  {batchOf(make([][]byte, MaxBatch+1)...)},
	} {
		for _, msg := range messages {
			_, err := Answer(msg, func([]byte) ([]byte, error) {
				t.Errorf("%x ran", msg)
				return nil, nil
			})
			if !errors.Is(err, errno) {
				t.Errorf("%x: %v, want %v", msg, err, errno)
			}
		}
	}
}

func FuzzBatch(f *testing.F) {
	f.Add(batchOf(slices.Repeat([][]byte{[]byte("no")}, MaxBatch)...))
	f.Add(batchOf(batchOf([]byte("long"))))
	f.Fuzz(func(t *testing.T, msg []byte) {
		if data, _ := Answer(msg, echo); IsBatch(msg) && replyHeaderBytes+len(data) > abi.MaxReplyBytes {
			t.Fatalf("a reply of %d bytes", len(data))
		}
	})
}

// TestCommandsCombine has a server that keeps its first reply until every other command waits.
func TestCommandsCombine(t *testing.T) {
	const callers = 100
	for _, padding := range []int{0, 1000} {
		pair, err := unix.Socketpair(unix.AF_UNIX, unix.SOCK_SEQPACKET|unix.SOCK_NONBLOCK, 0)
		if err != nil {
			t.Fatal(err)
		}
		server := os.NewFile(uintptr(pair[0]), "server")
		c := &Conn{sock: NewSocket(os.NewFile(uintptr(pair[1]), "client")), buf: make([]byte, abi.MaxReplyBytes)}
		var group sync.WaitGroup
		for i := range callers {
			group.Go(func() {
				command := fmt.Append(make([]byte, padding), i)
				if got, err := c.Do(command); err != nil || !bytes.Equal(got, command) {
					t.Errorf("caller %d got %q, %v", i, got, err)
				}
			})
		}
		messages := 0
		for served := 0; served < callers; messages++ {
			msg, _, err := ReadMessage(server, make([]byte, abi.MaxCommandBytes))
			if err != nil {
				t.Fatal(err)
			}
			before := served
			data, err := Answer(msg, func(command []byte) ([]byte, error) {
				served++
				return command, nil
			})
			if IsBatch(msg) && served == before+1 {
				t.Error("a lone command came in a batch")
			}
			c.queue.awaitLength(callers - served)
			if err := WriteMessage(server, AppendReply(nil, data, err)); err != nil {
				t.Fatal(err)
			}
		}
		group.Wait()
		if want := 1 + map[int]int{0: 4, 1000: 25}[padding]; messages > want {
			t.Errorf("%d commands of %d bytes took %d messages, want %d at most", callers, padding, messages, want)
		}
		_ = server.Close()
		for range 3 {
			group.Go(func() {
				if _, err := c.Do(nil); !errors.Is(err, ErrDisconnected) {
					t.Errorf("with no server: %v", err)
				}
			})
		}
		group.Wait()
		_ = c.Close()
	}
}

func (q *combiner) awaitLength(n int) {
	for have := -1; have != n; runtime.Gosched() {
		q.mu.Lock()
		have = len(q.waiting)
		q.mu.Unlock()
	}
}
