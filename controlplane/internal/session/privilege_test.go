package session

import (
	"testing"

	"golang.org/x/sys/unix"
)

func TestOnlyAnEqualIsCopiedToByPID(t *testing.T) {
	const ptrace, setuid, netAdmin = 1 << unix.CAP_SYS_PTRACE, 1 << unix.CAP_SETUID, 1 << unix.CAP_NET_ADMIN
	for name, c := range map[string]struct {
		client, daemon privileges
		want           bool
	}{
		"root and root":            {privileges{caps: ptrace | setuid}, privileges{caps: ptrace | setuid}, true},
		"a daemon that has XDP":    {privileges{uid: 7}, privileges{uid: 7, caps: netAdmin}, true},
		"another user":             {privileges{uid: 8}, privileges{uid: 7}, false},
		"another group":            {privileges{gid: 8}, privileges{gid: 7}, false},
		"another user namespace":   {privileges{namespace: "b", caps: ptrace}, privileges{namespace: "a"}, false},
		"root that cannot trace":   {privileges{caps: setuid}, privileges{caps: ptrace | setuid}, false},
		"a daemon that can setuid": {privileges{uid: 7}, privileges{uid: 7, caps: setuid}, false},
	} {
		if got := c.client.covers(c.daemon); got != c.want {
			t.Errorf("%s: got %v", name, got)
		}
	}
}
