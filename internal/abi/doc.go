// Package abi declares the layouts that roced and its clients share: the commands,
// which are the Linux kernel's own, the rings in shared memory, which are those of
// its rxe driver, and the doorbells that roced adds. Package ipc carries the commands.
package abi
