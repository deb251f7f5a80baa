// Package ipc carries the messages of package abi over a Unix socket: it has the
// socket, the client's end of a connection, and replies.
package ipc
