// Package verbs is RDMA for Go programs. It runs on a roced node, on a node
// embedded in the program (package embedded), and on RoCE hardware.
//
// The objects are those of the InfiniBand specification. A [Device] holds
// protection domains ([PD]) and completion queues ([CQ]). A PD holds memory
// regions ([Region]) and queue pairs ([QP]). A program posts work requests to a
// QP, and takes a [Completion] for each from a CQ. Memory that a request names
// belongs to the device until the request completes.
//
// Every method is safe for concurrent use. Posting and polling do not allocate,
// and make no system call while the node's worker is awake.
//
// Closing a Device closes everything on it. Closing any other object fails with
// [syscall.EBUSY] while something still uses it. A closed object gives
// [ErrClosed]. If the node stops, every call gives [ErrDeviceLost], and so do
// calls that were blocked. Where the device refuses a command, the error wraps
// the [syscall.Errno] that the kernel's verbs would give.
package verbs
