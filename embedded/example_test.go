package embedded_test

import (
	"context"
	"fmt"
	"io"
	"log"
	"net/http"
	"os"

	"github.com/roced/roced/embedded"
)

// An HTTP server on RDMA that needs no daemon and no privilege.
func ExampleStart() {
	node, err := embedded.Start(embedded.Config{Interfaces: []string{"eth0"}})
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

// A test of how a client bears a lossy network.
func ExampleStartNetwork() {
	network, err := embedded.StartNetwork(embedded.NetworkConfig{Hosts: 2, Seed: 7})
	if err != nil {
		log.Fatal(err)
	}
	defer network.Close()
	client, server := network.Hosts[0], network.Hosts[1]
	if err := network.AddFaults("loss=10%,opcode=send,opcode=write"); err != nil {
		log.Panic(err)
	}

	listener, err := server.ListenStream(context.Background(), ":7000")
	if err != nil {
		log.Panic(err)
	}
	go func() {
		if conn, err := listener.Accept(); err == nil {
			_, _ = fmt.Fprintln(conn, "hello from", server.Name)
			conn.Close()
		}
	}()
	conn, err := client.DialStream(context.Background(), server.Addr.String()+":7000")
	if err != nil {
		log.Panic(err)
	}
	if _, err := io.Copy(os.Stdout, conn); err != nil {
		log.Panic(err)
	}
	// Output: hello from h2
}
