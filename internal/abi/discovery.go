package abi

// The commands by which the preload library answers a program's questions about devices.
//
//c:export
const (
	// CmdNetlink carries a NETLINK_RDMA request, and replies with the messages that the kernel
	// would send. Only a FileList takes it.
	CmdNetlink Command = 0xc6
	// CmdRefreshCounters brings the counters' files in the device tree up to date. Only a FileList takes it.
	CmdRefreshCounters Command = 0xcb
	// CmdQueryGIDs takes a QueryGIDsCmd, and replies with a GIDEntry for each of those GIDs that is in use.
	CmdQueryGIDs Command = 0xcc
)

// QueryGIDsCmd names a part of a port's GID table.
//
//c:export
type QueryGIDsCmd struct{ Port, First, Count uint32 }

// GIDEntry is struct ib_uverbs_gid_entry.
type GIDEntry struct {
	GID                                [16]byte
	GIDIndex, PortNum, GIDType, Netdev uint32
}

// NetlinkPage comes before the request of a CmdNetlink, and before the messages of its reply. A dump that does not fit
// one reply goes on when the request is repeated with the reply's Position. That is 0 in the first request and the last reply.
//
//c:export
type NetlinkPage struct{ Position uint64 }
