package embedded_test

import (
	"context"
	"log"
	"net/http"

	"github.com/roced/roced/embedded"
)

// An HTTP server on RDMA that needs no daemon and no privilege.
func ExampleStart() {
	node, err := embedded.Start(embedded.Config{Interfaces: []string{"eth0"}, XDPMode: "off"})
	if err != nil {
		log.Fatal(err)
	}
	defer node.Close()
	listener, err := node.ListenStream(context.Background(), ":8080")
	if err == nil {
		err = http.Serve(listener, http.FileServer(http.Dir(".")))
	}
	log.Print(err)
}
