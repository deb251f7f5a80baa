// Http runs net/http over RDMA: a file server, and a client for it.
//
//	http serve :8080 DIRECTORY
//	http get http://HOST:8080/FILE
package main

import (
	"context"
	"fmt"
	"io"
	"log"
	"net"
	"net/http"
	"os"
	"time"

	"github.com/roced/roced/verbs"
)

func main() {
	log.SetFlags(0)
	var err error
	switch args := os.Args[1:]; {
	case len(args) == 3 && args[0] == "serve":
		err = serve(args[1], args[2])
	case len(args) == 2 && args[0] == "get":
		err = get(args[1])
	default:
		log.Print("usage: http serve [HOST]:PORT DIRECTORY\n       http get URL")
		os.Exit(2)
	}
	if err != nil {
		log.Fatal(err)
	}
}

func serve(address, directory string) error {
	root, err := os.OpenRoot(directory)
	if err != nil {
		return err
	}
	listener, err := verbs.ListenStream(context.Background(), address)
	if err != nil {
		return err
	}
	log.Printf("serving %s on %v", directory, listener.Addr())
	server := &http.Server{Handler: http.FileServerFS(root.FS()), ReadHeaderTimeout: time.Minute}
	return server.Serve(listener)
}

func get(url string) error {
	client := &http.Client{Transport: &http.Transport{
		DialContext: func(ctx context.Context, _, address string) (net.Conn, error) {
			return verbs.DialStream(ctx, address)
		},
	}}
	response, err := client.Get(url)
	if err != nil {
		return err
	}
	defer response.Body.Close()
	if response.StatusCode != http.StatusOK {
		return fmt.Errorf("%s: %d %s", url, response.StatusCode, http.StatusText(response.StatusCode))
	}
	_, err = io.Copy(os.Stdout, response.Body)
	return err
}
