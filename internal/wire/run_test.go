package wire

import (
	"bytes"
	"math/rand/v2"
	"testing"
)

func TestRunIsThePacketsOneByOne(t *testing.T) {
	withEachCRC(t, func(t *testing.T) {
		r, seed := rand.New(rand.NewPCG(1, 2)), Seed(7)
		p := Packet{Opcode: OpWriteMiddle, PKey: DefaultPKey, DestQP: 9, MigReq: true, BECN: true, AckReq: true, PSN: Mask24 - 1, Payload: randomBytes(r, 256)}
		previous := make([]byte, p.Size())
		seed.Encode(previous, &p)
		for range 3 { // past the wrap of the PSN
			p.AckReq, p.PSN, p.Payload = false, p.PSN.Add(1), randomBytes(r, 256)
			want, got := make([]byte, p.Size()), make([]byte, p.Size())
			seed.Encode(want, &p)
			seed.EncodeFollowing(got, previous, p.Payload)
			if !bytes.Equal(got, want) || !Follows(got, previous) {
				t.Fatalf("PSN %d: got\n%x, want\n%x", p.PSN, got, want)
			}
			for bit := range 8 * BTHLen {
				got[bit/8] ^= 1 << (bit % 8)
				if Follows(got, previous) {
					t.Errorf("a packet with bit %d of its BTH inverted counts as the next", bit)
				}
				got[bit/8] ^= 1 << (bit % 8)
			}
			previous = got
		}
	})
}
