package wire_test

import (
	"bytes"
	"encoding/binary"
	"fmt"
	"os"
	"strings"
	"unsafe"

	"github.com/roced/roced/internal/abi"
	raw "github.com/roced/roced/tests/internal/rawpeer"
	"github.com/roced/roced/verbs"
)

// patchEntry finds the ring entry that starts with id, and overwrites a word of it.
func (c *conn) patchEntry(id uint64, offset uintptr, value uint32) {
	maps, err := os.ReadFile("/proc/self/maps")
	c.check(err)
	self, err := os.OpenFile("/proc/self/mem", os.O_RDWR, 0)
	c.check(err)
	defer self.Close()
	for line := range strings.Lines(string(maps)) {
		var start, end int64
		if _, err := fmt.Sscanf(line, "%x-%x", &start, &end); err != nil || !strings.Contains(line, "roced-rings") {
			continue
		}
		ring := make([]byte, end-start)
		n, err := self.ReadAt(ring, start)
		if n == 0 { // a mapping may reach past the end of the ring file, which grows
			c.check(err)
		}
		if at := bytes.Index(ring[:n], word(id)); at >= 0 {
			_, err := self.WriteAt(binary.NativeEndian.AppendUint32(nil, value), start+int64(at)+int64(offset))
			c.check(err)
			return
		}
	}
	c.Fatal("the entry is in no ring")
}

// Garbage in a ring entry fails its QP, and no other QP of the same client.
func garbageInRing(s *session) {
	var send abi.SendWQE
	neighbour, id := s.connect(), uint64(0x5eed5eed5eed0000)
	for _, garbage := range []struct {
		offset uintptr
		value  uint32
	}{
		{unsafe.Offsetof(send.Opcode), 0x7f}, {unsafe.Offsetof(send.Opcode), 0xffffffff},
		{unsafe.Offsetof(send.NumSGE), 1000}, {unsafe.Offsetof(send.NumSGE), 0xffffffff},
		{abi.SendWQEBytes + 4, 0xffffffff}, {abi.SendWQEBytes + 8, 0xffffffff}, {abi.SendWQEBytes + 12, 0}, // the SGE
	} {
		id++
		c := s.connect()
		// In SQD the engine leaves the entry alone.
		c.check(c.qp.Modify(verbs.QPAttr{State: verbs.StateSQD}, verbs.AttrState))
		c.post(verbs.SendWR{ID: id, Local: c.mr.SGE(0, 8)})
		c.patchEntry(id, garbage.offset, garbage.value)
		c.check(c.qp.Modify(verbs.QPAttr{State: verbs.StateRTS}, verbs.AttrState))
		if got, _ := c.qp.SendCQ().Next(c.context()); got.ID != id || got.Err() == nil {
			c.Errorf("with %+v, the request completed as %+v", garbage, got)
		}
		c.expectError()
		neighbour.barrier()
	}

	var recv abi.RecvWQE
	c := s.connect()
	c.check(c.qp.PostRecv(verbs.RecvWR{ID: id + 1, Local: c.mr.SGE(0, 8)}))
	c.patchEntry(id+1, unsafe.Offsetof(recv.NumSGE), 0xffffffff)
	c.refuse(raw.OperationError, c.single(raw.SendOnly, nil, random(8)))
	neighbour.acknowledge(neighbour.postSend(8)[0].PSN, raw.OK)
	neighbour.sent(verbs.StatusSuccess)
}
