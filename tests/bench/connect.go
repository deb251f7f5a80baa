package main

import (
	"context"
	"errors"
	"fmt"
	"strconv"
	"sync"
	"sync/atomic"
	"time"

	"github.com/roced/roced/internal/lab"
	"github.com/roced/roced/verbs"
)

// connections sets connections up and closes them, that many at a time. Each has its own QP and CQs.
func connections(atOnce int) *probe {
	return &probe{name: fmt.Sprint("Dial and Close, ", atOnce, " at once"), host: func(t lab.T) reading {
		a, b := lab.Pair(t, lab.Link{})
		startNodes(a, b, "")
		address := fmt.Sprint(b.Addr4, ":7471")
		b.Start(cores(1), acceptor, address, atOnce).Expect("listening")
		return reading{perSecond: number(t, `(\S+) per second`, a.Run(cores(0), dialer, address, atOnce, *duration))}
	}}
}

// together runs f on as many goroutines as count says, and returns their errors.
func together(count string, f func() error) error {
	n, err := strconv.Atoi(count)
	errs := make([]error, n)
	var wg sync.WaitGroup
	for i := range errs {
		wg.Go(func() { errs[i] = f() })
	}
	wg.Wait()
	return errors.Join(append(errs, err)...)
}

var acceptor = lab.Program("accept", func(args []string) error {
	ctx, cancel := context.WithTimeout(context.Background(), lab.Patience)
	defer cancel()
	listener, err := verbs.Listen(ctx, args[0])
	if err != nil {
		return err
	}
	fmt.Println("listening")
	return together(args[1], func() error {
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
})

var dialer = lab.Program("dial", func(args []string) error {
	length, err := time.ParseDuration(args[2])
	if err != nil {
		return err
	}
	once := func() error {
		conn, err := verbs.Dial(context.Background(), args[0], verbs.ConnConfig{})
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
	err = together(args[1], func() error {
		for ; time.Since(start) < length; count.Add(1) {
			if err := once(); err != nil {
				return err
			}
		}
		return nil
	})
	fmt.Printf("%.0f per second\n", float64(count.Load())/time.Since(start).Seconds())
	return err
})
