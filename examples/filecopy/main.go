// Filecopy copies a file by RDMA READ. The server registers the file's pages,
// and then takes no part: the client reads them.
//
//	filecopy serve :7471 FILE
//	filecopy fetch HOST:7471 FILE
//
// Whoever can reach the port can read the file.
package main

import (
	"context"
	"encoding/binary"
	"errors"
	"fmt"
	"log"
	"math"
	"os"
	"os/signal"
	"syscall"

	"github.com/roced/roced/verbs"
)

const (
	chunk = 1 << 20 // bytes in one READ
	depth = 8       // READs in flight
	magic = 0x66696c65
)

// An offer is the private data with which the server accepts.
type offer struct {
	Magic uint32
	Size  uint64
	File  verbs.Remote
}

func main() {
	log.SetFlags(0)
	commands := map[string]func(ctx context.Context, address, path string) error{"serve": serve, "fetch": fetch}
	if len(os.Args) != 4 || commands[os.Args[1]] == nil {
		log.Print("usage: filecopy serve [HOST]:PORT FILE\n       filecopy fetch HOST:PORT FILE")
		os.Exit(2)
	}
	ctx, stop := signal.NotifyContext(context.Background(), os.Interrupt, syscall.SIGTERM)
	err := commands[os.Args[1]](ctx, os.Args[2], os.Args[3])
	stop()
	if err != nil {
		log.Fatal(err)
	}
}

func serve(ctx context.Context, address, path string) error {
	pages, err := mapFile(path)
	if err != nil {
		return err
	}
	listener, err := verbs.Listen(ctx, address)
	if err != nil {
		return err
	}
	defer listener.Close()
	log.Printf("serving %d bytes on %v", len(pages), listener.Addr())
	for {
		request, err := listener.Request(ctx)
		if errors.Is(err, context.Canceled) {
			return nil
		} else if err != nil {
			return err
		}
		go func() {
			if err := lend(ctx, request, pages); err != nil {
				log.Print(err)
			}
		}()
	}
}

func mapFile(path string) ([]byte, error) {
	file, err := os.Open(path)
	if err != nil {
		return nil, err
	}
	defer file.Close()
	info, err := file.Stat()
	switch {
	case err != nil:
		return nil, err
	case !info.Mode().IsRegular():
		return nil, fmt.Errorf("%s is not a regular file", path)
	case info.Size() == 0:
		return nil, nil
	}
	return syscall.Mmap(int(file.Fd()), 0, int(info.Size()), syscall.PROT_READ, syscall.MAP_SHARED)
}

// lend lets one client read the pages until it disconnects.
func lend(ctx context.Context, request *verbs.Request, pages []byte) error {
	defer request.Reject(nil) //nolint:errcheck // does nothing after Accept
	pd, err := request.Device().AllocPD()
	if err != nil {
		return err
	}
	defer pd.Close()
	o := offer{Magic: magic, Size: uint64(len(pages))}
	if len(pages) > 0 {
		region, err := pd.Register(pages, verbs.AccessRemoteRead)
		if err != nil {
			return err
		}
		defer region.Close()
		o.File = region.Remote(0)
	}
	qp, err := pd.CreateQP(verbs.QPConfig{})
	if err != nil {
		return err
	}
	defer qp.Close()
	privateData, err := binary.Append(nil, binary.BigEndian, o)
	if err != nil {
		return err
	}
	conn, err := request.Accept(ctx, qp, privateData)
	if err != nil {
		return err
	}
	<-conn.Done()
	return conn.Close()
}

func fetch(ctx context.Context, address, path string) error {
	conn, err := verbs.Dial(ctx, address, verbs.ConnConfig{})
	if err != nil {
		return err
	}
	defer conn.Close()
	var o offer
	if _, err := binary.Decode(conn.PrivateData(), binary.BigEndian, &o); err != nil || o.Magic != magic || o.Size > math.MaxInt {
		return fmt.Errorf("%s is not served by filecopy", address)
	}
	file, err := os.OpenFile(path, os.O_WRONLY|os.O_CREATE|os.O_EXCL, 0o666)
	if err != nil {
		return err
	}
	if err := errors.Join(pull(ctx, conn.QP(), o, file), file.Close()); err != nil {
		return errors.Join(err, os.Remove(path))
	}
	log.Printf("copied %d bytes", o.Size)
	return nil
}

// pull keeps several READs in flight, each to its own part of one buffer. They complete in order.
func pull(ctx context.Context, qp *verbs.QP, o offer, file *os.File) error {
	buffer, err := qp.PD().Alloc(depth*chunk, verbs.AccessLocalWrite)
	if err != nil {
		return err
	}
	size := int(o.Size)
	span := func(offset int) (start, length int) { return offset % (depth * chunk), min(chunk, size-offset) }
	for asked, written := 0, 0; written < size; written += chunk {
		for ; asked < size && asked < written+depth*chunk; asked += chunk {
			read := verbs.SendWR{Op: verbs.OpRead, Local: buffer.SGE(span(asked)), Remote: o.File.Add(asked)}
			if err := qp.PostSend(read); err != nil {
				return err
			}
		}
		if _, err := qp.SendCQ().Next(ctx); err != nil {
			return fmt.Errorf("read at byte %d: %w", written, err)
		}
		start, length := span(written)
		if _, err := file.Write(buffer.Bytes()[start : start+length]); err != nil {
			return err
		}
	}
	return nil
}
