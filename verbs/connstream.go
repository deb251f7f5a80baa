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
//
// What Write has accepted survives the program. Write posts it before it returns, and the daemon
// lets the QP linger. Where no daemon outlives the program, Write waits for the acknowledgement.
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
	streamSends    = 127
	streamReceives = 511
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
	lingers bool          // the QP completes its sends although the program ends
	drained chan struct{} // closed when takeCompletions has returned
	writing sync.Mutex    // keeps the bytes of one Write together

	mu      sync.Mutex
	changed sync.Cond
	probe   *time.Timer
	err     error // why the QP has stopped
	closed  bool

	arrived, read, credited    uint64
	ended                      bool // the peer will write no more
	written, sent, used        uint64
	sends                      int // in flight
	probing, ending, endPosted bool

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
	s.cq, err = dev.CreateCQ(streamSends + streamReceives)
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
	s.conn.id.stream.Store(s)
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
	s.lingers, err = s.qp.impl.Linger()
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
	case kind == immCredit && s.used+count <= s.written:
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

// flush posts the credit and the end that are due, as far as there is room.
func (s *stream) flush() {
	if unannounced := s.read - s.credited; s.mayPost() && (unannounced >= streamRing/4 || s.probing) {
		s.credited, s.probing = s.read, false
		_ = s.post(SendWR{Op: OpSendImm, Imm: immCredit | uint32(unannounced)}) // takeCompletions learns of a failure
	}
	if s.mayPost() && s.ending && !s.endPosted {
		s.endPosted = true
		_ = s.post(SendWR{Op: OpSendImm, Imm: immEnd})
	}
}

func (s *stream) mayPost() bool { return s.sends < streamSends && s.err == nil }

func (s *stream) post(wr SendWR) error {
	s.sends++
	err := s.qp.PostSend(wr)
	if err != nil {
		s.conn.id.end(err) // which stops the QP, and so takeCompletions
	}
	return err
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
		if err == nil && total == len(b) && !s.lingers {
			s.mu.Lock()
			err = s.awaitSent(&s.writeDeadline)
			s.mu.Unlock()
		}
		if err != nil || total == len(b) {
			return total, s.opError("write", err)
		}
	}
}

// awaitSent waits until the peer's host has all that was written. A peer that has disconnected wants no more.
func (s *stream) awaitSent(d *deadline) error {
	for end := s.written; s.sent < end && !errors.Is(s.err, syscall.ECONNRESET); s.changed.Wait() {
		if s.err != nil {
			return s.err
		}
		if d.passed() {
			return os.ErrDeadlineExceeded
		}
	}
	return nil
}

// linger is awaitSent for a stream whose node is closing.
func (s *stream) linger(until time.Time) {
	s.mu.Lock()
	defer s.mu.Unlock()
	var d deadline
	d.set(s, until)
	defer d.set(s, time.Time{})
	_ = s.awaitSent(&d) // as at the end of a program, nobody is told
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
		case len(b) == 0:
			return 0, nil
		case room > 0 && s.mayPost():
			from, to := s.written%streamRing, s.written%uint64(s.peer.Size)
			n := copy(s.out.Bytes()[from:], b[:min(uint64(len(b)), room, uint64(s.peer.Size)-to)])
			wr := SendWR{ID: uint64(n), Op: OpWriteImm, Imm: immData | uint32(n), Local: s.out.SGE(int(from), n), Remote: s.peer.Ring.Add(int(to))}
			if err := s.post(wr); err != nil {
				return 0, err
			}
			s.written += uint64(n)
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

// Close waits until the peer's host has all that was written, and the end of the stream.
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
