package verbs

import (
	"cmp"
	"context"
	"encoding/binary"
	"errors"
	"fmt"
	"io"
	"net"
	"os"
	"sync"
	"syscall"
	"time"
)

// A stream carries bytes over an RC QP. Each end has a ring that the other
// fills by RDMA WRITE, and names it in its private data. The immediate data of
// a message holds a kind and a byte count. Receives have no buffer and are
// posted again at once, so RNR retries are all the flow control that they need.
const (
	immData   = iota << immShift // that many more bytes are in your ring
	immCredit                    // I have read that many more bytes
	immEnd                       // I will write no more

	immShift = 30
	immCount = 1<<immShift - 1
)

const (
	streamMagic    = 0x72637331 // "rcs1"
	streamRing     = 256 << 10
	streamChunk    = 64 << 10 // copied at a time, so that copying and sending overlap
	streamSends    = 32
	streamReceives = 128
	streamLinger   = 10 * time.Second
	streamProbe    = 15 * time.Second // finds a peer that has gone without a word
)

// streamHello is the private data, in network order.
type streamHello struct {
	Magic, Size uint32
	Ring        Remote
}

var errNotStream = fmt.Errorf("the peer does not speak the stream protocol: %w", syscall.EPROTO)

func parseHello(privateData []byte) (h streamHello, err error) {
	_, err = binary.Decode(privateData, binary.BigEndian, &h)
	if err != nil || h.Magic != streamMagic || h.Size == 0 {
		return h, errNotStream
	}
	return h, nil
}

// stream is a net.Conn. Its counters are positions in the byte stream.
type stream struct {
	conn    *Conn
	qp      *QP
	cq      *CQ
	in, out *Region
	peer    streamHello
	drained chan struct{} // closed when takeCompletions has returned
	writing sync.Mutex    // keeps the bytes of one Write together

	mu      sync.Mutex
	changed sync.Cond
	probe   *time.Timer
	err     error // why the QP has stopped
	closed  bool

	arrived, read, credited     uint64
	ended                       bool // the peer will write no more
	written, posted, sent, used uint64
	sends                       int // in flight
	probing, ending, endPosted  bool

	readDeadline, writeDeadline deadline
}

// newStream makes the QP and the rings, and connects them.
func newStream(ctx context.Context, dev *Device, connect handshake) (*stream, error) {
	s := &stream{drained: make(chan struct{})}
	s.changed.L = &s.mu
	pd, err := dev.AllocPD()
	if err != nil {
		return nil, err
	}
	s.cq, err = dev.CreateCQ(2 * (streamSends + streamReceives))
	if err != nil {
		return nil, errors.Join(err, pd.Close())
	}
	caps := QPCaps{MaxSendWR: streamSends, MaxRecvWR: streamReceives}
	s.qp, err = pd.CreateQP(QPConfig{SendCQ: s.cq, RecvCQ: s.cq, Caps: caps})
	if err != nil {
		return nil, errors.Join(err, s.cq.Close(), pd.Close())
	}
	s.qp.ownCQs = append(s.qp.ownCQs, s.cq)
	hello, err := s.prepare(pd)
	if err != nil {
		return nil, errors.Join(err, closeWithPD(s.qp))
	}
	s.conn, err = connect.own(ctx, s.qp, hello)
	if err != nil {
		return nil, err
	}
	s.peer, err = parseHello(s.conn.PrivateData())
	if err != nil {
		return nil, errors.Join(err, s.conn.Close())
	}
	s.mu.Lock()
	defer s.mu.Unlock()
	s.probe = time.AfterFunc(streamProbe, s.sendProbe)
	go s.takeCompletions()
	return s, nil
}

func (s *stream) prepare(pd *PD) (hello []byte, err error) {
	s.in, err = pd.Alloc(streamRing, AccessLocalWrite|AccessRemoteWrite)
	if err != nil {
		return nil, err
	}
	s.out, err = pd.Alloc(streamRing, 0)
	if err != nil {
		return nil, err
	}
	if err := s.qp.PostRecv(make([]RecvWR, streamReceives)...); err != nil {
		return nil, err
	}
	return binary.Append(nil, binary.BigEndian, streamHello{streamMagic, streamRing, s.in.Remote(0)})
}

// takeCompletions takes completions until the QP fails. The end of the connection flushes
// the receives, so all that arrived before it is seen first.
func (s *stream) takeCompletions() {
	defer close(s.drained)
	var batch [32]Completion
	var receives [len(batch)]RecvWR
	for running := true; running; {
		n, err := s.cq.Wait(context.Background(), batch[:])
		s.mu.Lock()
		taken := 0
		for i := 0; i < n && err == nil; i++ {
			err = s.complete(&batch[i])
			if batch[i].Op >= OpRecv {
				taken++
			}
		}
		if err == nil {
			err = s.qp.PostRecv(receives[:taken]...)
		}
		running = err == nil
		if running {
			s.flush()
		} else {
			s.fail(err)
		}
		s.changed.Broadcast()
		s.mu.Unlock()
	}
}

func (s *stream) complete(c *Completion) error {
	if err := c.Err(); err != nil {
		return err
	}
	if c.Op < OpRecv {
		s.sends--
		s.sent += c.ID
		return nil
	}
	switch kind, count := c.Imm&^immCount, uint64(c.Imm&immCount); {
	case c.Flags&HasImm == 0:
		return errNotStream
	case kind == immData && !s.ended && s.arrived+count <= s.credited+streamRing:
		s.arrived += count
	case kind == immCredit && s.used+count <= s.posted:
		s.used += count
	case kind == immEnd:
		s.ended = true
	default:
		return errNotStream
	}
	return nil
}

func (s *stream) fail(err error) {
	s.probe.Stop()
	s.conn.id.end(err)
	err = s.conn.Err()
	if errors.Is(err, ErrDisconnected) || errors.Is(err, StatusFlushed) {
		err = syscall.ECONNRESET
	}
	s.err = err
}

// flush posts all that there is room for. What must wait goes out later as one
// request, so small writes merge when the link is busy.
func (s *stream) flush() {
	for s.sends < streamSends && s.err == nil {
		wr := SendWR{Op: OpSendImm}
		switch unannounced := s.read - s.credited; {
		case unannounced >= streamRing/4 || s.probing:
			wr.Imm, s.credited, s.probing = immCredit|uint32(unannounced), s.read, false
		case s.posted < s.written:
			from, to := s.posted%streamRing, s.posted%uint64(s.peer.Size)
			n := min(s.written-s.posted, streamRing-from, uint64(s.peer.Size)-to)
			wr = SendWR{ID: n, Op: OpWriteImm, Imm: immData | uint32(n), Local: s.out.SGE(int(from), int(n)), Remote: s.peer.Ring.Add(int(to))}
			s.posted += n
		case s.ending && !s.endPosted:
			wr.Imm, s.endPosted = immEnd, true
		default:
			return
		}
		s.sends++
		if err := s.qp.PostSend(wr); err != nil {
			s.conn.id.end(err) // which stops the QP, and so takeCompletions
			return
		}
	}
}

func (s *stream) sendProbe() {
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.err == nil && !s.closed {
		s.probing = s.sends == 0
		s.flush()
		s.probe.Reset(streamProbe)
	}
}

func (s *stream) Read(b []byte) (int, error) {
	s.mu.Lock()
	defer s.mu.Unlock()
	for {
		switch {
		case s.closed:
			return 0, s.opError("read", net.ErrClosed)
		case s.readDeadline.passed():
			return 0, s.opError("read", os.ErrDeadlineExceeded)
		case s.read < s.arrived || len(b) == 0:
			b = b[:min(uint64(len(b)), s.arrived-s.read)]
			n := copy(b, s.in.Bytes()[s.read%streamRing:])
			copy(b[n:], s.in.Bytes())
			if s.conn.dev.closed.Load() { // the ring has lost its contents, perhaps during the copy
				return 0, s.opError("read", ErrClosed)
			}
			s.read += uint64(len(b))
			s.flush()
			return len(b), nil
		case s.ended:
			return 0, io.EOF
		case s.err != nil:
			return 0, s.opError("read", s.err)
		}
		s.changed.Wait()
	}
}

func (s *stream) Write(b []byte) (total int, err error) {
	s.writing.Lock()
	defer s.writing.Unlock()
	for {
		n, err := s.writeChunk(b[total:min(len(b), total+streamChunk)])
		total += n
		if err != nil || total == len(b) {
			return total, s.opError("write", err)
		}
	}
}

func (s *stream) writeChunk(b []byte) (int, error) {
	s.mu.Lock()
	defer s.mu.Unlock()
	for {
		// A byte's place is free here once it is sent, and at the peer once it is read.
		room := min(s.sent+streamRing, s.used+uint64(s.peer.Size)) - s.written
		switch {
		case s.closed:
			return 0, net.ErrClosed
		case s.writeDeadline.passed():
			return 0, os.ErrDeadlineExceeded
		case s.ending:
			return 0, syscall.EPIPE
		case s.err != nil:
			return 0, s.err
		case room > 0 || len(b) == 0:
			n := copy(s.out.Bytes()[s.written%streamRing:], b[:min(uint64(len(b)), room)])
			s.written += uint64(n)
			s.flush()
			return n, nil
		}
		s.changed.Wait()
	}
}

// CloseWrite lets the peer read to the end, as on a TCP connection.
func (s *stream) CloseWrite() error {
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.closed {
		return s.opError("close", net.ErrClosed)
	}
	s.endWrites()
	return nil
}

func (s *stream) endWrites() {
	s.ending = true
	s.flush()
	s.changed.Broadcast()
}

// Close waits until the peer's host has all that was written. No kernel goes on
// sending for a program that exits, as it would on TCP.
func (s *stream) Close() error {
	s.mu.Lock()
	if s.closed {
		s.mu.Unlock()
		return s.opError("close", net.ErrClosed)
	}
	s.closed = true
	s.probe.Stop()
	s.endWrites()
	s.readDeadline.set(s, time.Time{})
	s.writeDeadline.set(s, time.Now().Add(streamLinger))
	for s.err == nil && s.sends > 0 && !s.writeDeadline.passed() {
		s.changed.Wait()
	}
	s.writeDeadline.set(s, time.Time{})
	var lost error
	if s.sent < s.written && !errors.Is(s.err, syscall.ECONNRESET) {
		lost = fmt.Errorf("the peer did not acknowledge the last %d bytes: %w", s.written-s.sent, cmp.Or[error](s.err, syscall.ETIMEDOUT))
	}
	s.mu.Unlock()
	err := s.conn.Close()
	<-s.drained
	return s.opError("close", errors.Join(lost, err))
}

func (s *stream) LocalAddr() net.Addr  { return net.TCPAddrFromAddrPort(s.conn.local) }
func (s *stream) RemoteAddr() net.Addr { return net.TCPAddrFromAddrPort(s.conn.remote) }

func (s *stream) opError(op string, err error) error {
	if err == nil {
		return nil
	}
	return &net.OpError{Op: op, Net: "rdma", Source: s.LocalAddr(), Addr: s.RemoteAddr(), Err: err}
}

func (s *stream) SetDeadline(t time.Time) error {
	return s.setDeadlines(t, &s.readDeadline, &s.writeDeadline)
}

func (s *stream) SetReadDeadline(t time.Time) error  { return s.setDeadlines(t, &s.readDeadline) }
func (s *stream) SetWriteDeadline(t time.Time) error { return s.setDeadlines(t, &s.writeDeadline) }

func (s *stream) setDeadlines(t time.Time, deadlines ...*deadline) error {
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.closed {
		return s.opError("set deadline", net.ErrClosed)
	}
	for _, d := range deadlines {
		d.set(s, t)
	}
	return nil
}

// A deadline wakes a stream's waiters when it passes. The stream's lock guards it.
type deadline struct {
	at    time.Time
	timer *time.Timer
}

func (d *deadline) passed() bool { return !d.at.IsZero() && !time.Now().Before(d.at) }

func (d *deadline) set(s *stream, t time.Time) {
	if d.timer != nil {
		d.timer.Stop()
	}
	d.at = t
	if t.IsZero() {
		return
	}
	wait := time.Until(t)
	d.at = time.Now().Add(wait) // on the monotonic clock, like the timer
	d.timer = time.AfterFunc(wait, func() {
		s.mu.Lock()
		defer s.mu.Unlock()
		s.changed.Broadcast()
	})
}
