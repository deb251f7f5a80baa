package admin

import (
	"net"
	"path/filepath"
	"strings"
	"testing"
	"time"
)

// The socket of a stopped daemon accepts, and then says nothing.
func TestTimeoutNamesASilentDaemon(t *testing.T) {
	dir := t.TempDir()
	listener, err := net.Listen("unix", filepath.Join(dir, SocketName))
	if err != nil {
		t.Fatal(err)
	}
	defer listener.Close()
	c := NewClient(dir)
	c.Timeout = 20 * time.Millisecond
	if _, err := c.Links(t.Context()); err == nil || !strings.HasPrefix(err.Error(), "roced in "+dir+" gave no answer for 20ms") {
		t.Errorf("got %v", err)
	}
}
