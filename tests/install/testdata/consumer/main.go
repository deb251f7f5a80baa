// Command consumer stands for a program in another module that uses verbs.
package main

import (
	"fmt"
	"log"

	"github.com/roced/roced/verbs"
)

func main() {
	device, err := verbs.Open("")
	if err != nil {
		log.Fatal(err)
	}
	defer device.Close()
	fmt.Println(device.Info().Name, device.Info().Interface)
}
