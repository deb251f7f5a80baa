// Package abi is the interface between roced and its clients: the commands on
// the socket, which are the Linux kernel's own, the rings in shared memory, which
// are those of its rxe driver, and the doorbells that roced adds beside them.
package abi
