package main

import (
	"context"
	"fmt"
	"time"

	"github.com/roced/roced/internal/lab"
	"github.com/roced/roced/verbs"
)

// connections sets connections up and closes them, one after the other.
var connections = &probe{name: "Dial and Close", host: func(t lab.T) reading {
	a, b := lab.Pair(t, lab.Link{})
	startNodes(a, b, "")
	address := fmt.Sprint(b.Addr4, ":7471")
	b.Start(cores(1), acceptor, address).Expect("listening")
	return reading{perSecond: number(t, `(\S+) per second`, a.Run(cores(0), dialer, address, *duration))}
}}

var acceptor = lab.Program("accept", func(args []string) error {
	ctx, cancel := context.WithTimeout(context.Background(), lab.Patience)
	defer cancel()
	listener, err := verbs.Listen(ctx, args[0])
	if err != nil {
		return err
	}
	fmt.Println("listening")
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

var dialer = lab.Program("dial", func(args []string) error {
	length, err := time.ParseDuration(args[1])
	if err != nil {
		return err
	}
	start, count := time.Now(), 0
	for ; time.Since(start) < length; count++ {
		conn, err := verbs.Dial(context.Background(), args[0], verbs.ConnConfig{})
		if err != nil {
			return err
		}
		if err := conn.Close(); err != nil {
			return err
		}
	}
	fmt.Printf("%.0f per second\n", float64(count)/time.Since(start).Seconds())
	return nil
})
