// Command connect-rate sets connections up and closes them. Each has its own QP and CQs.
// It uses only the public API, so that the benchmark can compile it against an earlier commit.
package main

import (
	"context"
	"errors"
	"flag"
	"fmt"
	"log"
	"sync"
	"sync/atomic"
	"time"

	"github.com/roced/roced/verbs"
)

var (
	listen   = flag.Bool("listen", false, "accept connections, for two minutes")
	parallel = flag.Int("parallel", 1, "connections under way at once")
	duration = flag.Duration("duration", time.Second, "time to dial for")
)

func main() {
	flag.Parse()
	run := dial
	if *listen {
		run = accept
	}
	if err := run(flag.Arg(0)); err != nil {
		log.Fatal(err)
	}
}

// together runs f on -parallel goroutines, and returns their errors.
func together(f func() error) error {
	errs := make([]error, *parallel)
	var wg sync.WaitGroup
	for i := range errs {
		wg.Go(func() { errs[i] = f() })
	}
	wg.Wait()
	return errors.Join(errs...)
}

func accept(address string) error {
	ctx, cancel := context.WithTimeout(context.Background(), 2*time.Minute)
	defer cancel()
	listener, err := verbs.Listen(ctx, address)
	if err != nil {
		return err
	}
	fmt.Println("listening")
	return together(func() error {
		for {
			conn, err := listener.Accept(ctx, verbs.ConnConfig{})
			if err != nil {
				return err
			}
			go func() {
				<-conn.Done()
				_ = conn.Close()
			}()
		}
	})
}

func dial(address string) error {
	once := func() error {
		conn, err := verbs.Dial(context.Background(), address, verbs.ConnConfig{})
		if err != nil {
			return err
		}
		return conn.Close()
	}
	if err := once(); err != nil { // which opens the devices
		return err
	}
	var count atomic.Int64
	start := time.Now()
	err := together(func() error {
		for ; time.Since(start) < *duration; count.Add(1) {
			if err := once(); err != nil {
				return err
			}
		}
		return nil
	})
	fmt.Printf("%.0f per second\n", float64(count.Load())/time.Since(start).Seconds())
	return err
}
