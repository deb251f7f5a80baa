package abi

// The commands by which a region keeps its pages.
//
//c:export
const (
	// CmdFollowMoves takes nothing, and carries a socket on which the calling process then sends PageMoves.
	// It needs a socket of its own for them, because it sends them from inside malloc.
	CmdFollowMoves Command = 0xd0
	// CmdWriteRegion takes a WriteRegionCmd.
	CmdWriteRegion Command = 0xd1
)

// AccessUnbacked is an access flag of REG_MR and REREG_MR. It says that the client could not fault
// the pages in. The daemon then refuses the command with EFAULT, unless it finds another error first.
//
//c:export
const AccessUnbacked = 1 << 19

// The kinds of PageMove.
//
//c:export
const (
	// PagesHold is answered with one byte once no copy is under way. None starts until PagesResume.
	PagesHold = 1 + iota
	// PagesMoved comes between the other two, and has no answer.
	PagesMoved
	// PagesResume is answered with one byte.
	PagesResume
)

// PageMove says that the pages which the region of Key registered at Addr now lie at To.
//
//c:export
type PageMove struct {
	Kind, Key        uint32
	Addr, Length, To uint64
}

// WriteRegionCmd has the daemon store a received payload that the client cannot store itself.
//
//c:export
type WriteRegionCmd struct {
	Addr         uint64
	LKey, Length uint32
	Data         [256]byte
}
