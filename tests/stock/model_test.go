package stock

import (
	"fmt"
	"testing"

	"github.com/roced/roced/tests/testnet"
)

// runModel gives seeded random work to the real library and daemon: see testdata/check-model.c.
func runModel(t *testing.T, seeds int) {
	const port = 7000
	model := buildCheck(t, "model")
	run := func(t *testing.T, responder, requester end, firstSeed int) {
		command := fmt.Sprint(model, " ", firstSeed, " ", seeds)
		server := responder.start(command)
		responder.AwaitTCP(port)
		client := requester.start(command, responder.Addr4)
		select { // whichever fails first says why
		case <-server.Done():
			server.Wait()
		case <-client.Done():
		}
		expectOutput(t, client.Wait()+server.Wait(), "(?s)ok.*ok")
	}
	t.Run("two hosts", func(t *testing.T) {
		a, b := rocedPair(t, testnet.Link{})
		run(t, a, b, 0)
		expectNoClients(t, a, b)
	})
	t.Run("one host, three workers", func(t *testing.T) {
		a := rocedAlone(t, "--workers 3")
		run(t, a, a, seeds)
	})
	t.Run("loss", func(t *testing.T) {
		a, b := rocedPair(t, testnet.Link{})
		// Only requests are lost. On a NIC too, a responder that exits cannot repeat its last ACK.
		_, err := b.node.Admin.AddFaults(t.Context(), "loss=1%")
		testnet.Check(t, err)
		run(t, a, b, 2*seeds)
	})
}

func TestRandomWorkAgreesWithAModel(t *testing.T) { runModel(t, 60) }
