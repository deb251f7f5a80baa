package cm

import (
	"bytes"
	"context"
	"encoding/binary"
	"errors"
	"fmt"

	"github.com/roced/roced/tests/testnet"
	"github.com/roced/roced/verbs"
)

// peer plays one side of rping or udaddy on roced: peer ROLE ADDRESS.
var peer = testnet.Program("peer", func(args []string) error {
	ctx, cancel := context.WithTimeout(context.Background(), testnet.Patience)
	defer cancel()
	node, err := verbs.OpenNode("")
	if err != nil {
		return err
	}
	return errors.Join(roles[args[0]](ctx, node, args[1]), node.Close())
})

var roles = map[string]func(context.Context, *verbs.Node, string) error{
	"rping-client": func(ctx context.Context, n *verbs.Node, address string) error {
		return rpingClient(ctx, n, address, false)
	},
	"rping-client-stays": func(ctx context.Context, n *verbs.Node, address string) error {
		return rpingClient(ctx, n, address, true)
	},
	"rping-server": func(ctx context.Context, n *verbs.Node, address string) error {
		return rpingServer(ctx, n, address, true)
	},
	"rping-server-leaves": func(ctx context.Context, n *verbs.Node, address string) error {
		return rpingServer(ctx, n, address, false)
	},
	"udaddy-client": udaddyClient,
	"udaddy-server": udaddyServer,
}

const (
	rounds  = 3
	pingLen = 3000 // several packets
	dataLen = 101  // of a datagram
)

// In a round of rping the client names a buffer, which the server reads, and
// then another, to which the server writes the same. The server answers each.
type rping struct {
	qp     *verbs.QP
	region *verbs.Region // an advert, then the source and the sink
}

type advert struct {
	Buffer verbs.Remote
	Size   uint32
}

const advertLen, source, sink = 16, 16, 16 + pingLen

func (r *rping) prepare(qp *verbs.QP) (err error) {
	r.qp = qp
	r.region, err = qp.PD().Alloc(sink+pingLen, verbs.AccessLocalWrite|verbs.AccessRemoteRead|verbs.AccessRemoteWrite)
	if err != nil {
		return err
	}
	return qp.PostRecv(verbs.RecvWR{Local: r.region.SGE(0, advertLen)})
}

func (r *rping) send(ctx context.Context, a advert) error {
	message, _ := binary.Append(nil, binary.BigEndian, a)
	return perform(ctx, r.qp, verbs.SendWR{Inline: message})
}

func (r *rping) receive(ctx context.Context) (a advert, err error) {
	c, err := r.qp.RecvCQ().Next(ctx)
	if err != nil {
		return a, err
	}
	if _, err := binary.Decode(r.region.Bytes()[:c.Length], binary.BigEndian, &a); err != nil {
		return a, err
	}
	return a, r.qp.PostRecv(verbs.RecvWR{Local: r.region.SGE(0, advertLen)})
}

func rpingClient(ctx context.Context, node *verbs.Node, address string, stay bool) error {
	var r rping
	conn, err := node.Dial(ctx, address, verbs.ConnConfig{Prepare: r.prepare})
	if err != nil {
		return err
	}
	sent, echoed := r.region.Bytes()[source:sink], r.region.Bytes()[sink:]
	for round := range rounds {
		fill(sent[:pingLen-1], round) // the server takes it as a string
		for _, offset := range []int{source, sink} {
			if err := r.send(ctx, advert{r.region.Remote(offset), pingLen}); err != nil {
				return err
			}
			if _, err := r.receive(ctx); err != nil {
				return err
			}
		}
		if !bytes.Equal(sent, echoed) {
			return fmt.Errorf("round %d came back as %q", round, echoed)
		}
	}
	return finish(ctx, conn, stay)
}

func rpingServer(ctx context.Context, node *verbs.Node, address string, stay bool) error {
	listener, err := node.Listen(ctx, address)
	if err != nil {
		return err
	}
	fmt.Println("listening")
	var r rping
	conn, err := listener.Accept(ctx, verbs.ConnConfig{Prepare: r.prepare})
	if err != nil {
		return err
	}
	for step := range 2 * rounds {
		a, err := r.receive(ctx)
		if err != nil {
			return err
		}
		op := []verbs.Op{verbs.OpRead, verbs.OpWrite}[step%2]
		if err := perform(ctx, r.qp, verbs.SendWR{Op: op, Local: r.region.SGE(source, int(a.Size)), Remote: a.Buffer}); err != nil {
			return err
		}
		// The client may disconnect before its acknowledgement of the last answer is in.
		if err := r.send(ctx, advert{}); err != nil && (step < 2*rounds-1 || !errors.Is(err, verbs.StatusFlushed)) {
			return err
		}
	}
	return finish(ctx, conn, stay)
}

// finish disconnects or, with stay, waits for the peer to do so and for the flush that follows.
func finish(ctx context.Context, conn *verbs.Conn, stay bool) error {
	fmt.Println("rounds done")
	if stay {
		if _, err := conn.QP().RecvCQ().Next(ctx); !errors.Is(err, verbs.StatusFlushed) || !errors.Is(conn.Err(), verbs.ErrDisconnected) {
			return fmt.Errorf("the receive ended with %w, and the connection with %w", err, conn.Err())
		}
	}
	return conn.Close()
}

// In udaddy the client sends datagrams, with its QP number as immediate data, and the server sends as many back.
type udaddy struct {
	qp     *verbs.QP
	region *verbs.Region
}

func newUdaddy(dev *verbs.Device) (u udaddy, err error) {
	pd, err := dev.AllocPD()
	if err != nil {
		return u, err
	}
	u.qp, err = pd.CreateQP(verbs.QPConfig{Type: verbs.UD, QKey: verbs.DatagramQKey})
	if err != nil {
		return u, err
	}
	u.region, err = pd.Alloc(verbs.GRHSize+dataLen, verbs.AccessLocalWrite)
	if err != nil {
		return u, err
	}
	wr := verbs.RecvWR{Local: u.region.SGE(0, verbs.GRHSize+dataLen)}
	return u, u.qp.PostRecv(wr, wr, wr)
}

func (u udaddy) send(ctx context.Context, address verbs.Address, qpn, qkey uint32) error {
	ah, err := u.qp.PD().CreateAH(address)
	for i := 0; i < rounds && err == nil; i++ {
		err = perform(ctx, u.qp, verbs.SendWR{
			Op: verbs.OpSendImm, Imm: u.qp.Number(), Local: u.region.SGE(verbs.GRHSize, dataLen), To: verbs.Destination{AH: ah, QP: qpn, QKey: qkey},
		})
	}
	return err
}

func (u udaddy) receive(ctx context.Context) (qpn uint32, err error) {
	for range rounds {
		c, err := u.qp.RecvCQ().Next(ctx)
		if err != nil {
			return 0, err
		}
		qpn = c.SourceQP
		if c.Length != verbs.GRHSize+dataLen || c.Imm != qpn {
			return 0, fmt.Errorf("received %+v", c)
		}
	}
	return qpn, nil
}

func udaddyClient(ctx context.Context, node *verbs.Node, address string) error {
	service, err := node.LookupDatagram(ctx, address, nil)
	if err != nil {
		return err
	}
	u, err := newUdaddy(service.Device)
	if err != nil {
		return err
	}
	if err := u.send(ctx, service.Address, service.QP, service.QKey); err != nil {
		return err
	}
	_, err = u.receive(ctx)
	return err
}

func udaddyServer(ctx context.Context, node *verbs.Node, address string) error {
	listener, err := node.ListenDatagram(ctx, address)
	if err != nil {
		return err
	}
	fmt.Println("listening")
	request, err := listener.Request(ctx)
	if err != nil {
		return err
	}
	u, err := newUdaddy(request.Device())
	if err != nil {
		return err
	}
	if err := request.Answer(u.qp, nil); err != nil {
		return err
	}
	qpn, err := u.receive(ctx)
	if err != nil {
		return err
	}
	back, err := verbs.ReplyAddress(u.region.Bytes())
	if err != nil {
		return err
	}
	return u.send(ctx, back, qpn, verbs.DatagramQKey)
}
