package check

import (
	"github.com/roced/roced/internal/abi"
	"github.com/roced/roced/internal/rdma"
)

// What the checker shares with the preload library. A change here raises abi.ProtocolVersion.

//go:generate go run github.com/roced/roced/internal/cheader ../../../../preload/check/protocol.h

// The kinds of message. Most fill the part of a checkMessage that has their name.
//
//c:export
const (
	checkHello = iota // followed by the run directory, the host's name and the program's, each with a NUL; brings standard error, maps and mem
	checkSite         // followed by the return addresses of the site
	checkOpen         // followed by the device's name; brings the daemon's watch, if it has one
	checkClose
	checkExit
	checkCommand // followed by the command, the data of its reply, and the text of a refusal
	checkTracks
	checkRefused
	checkFailed
	checkOverrun
	checkReads
	checkChanged
	checkLost
	checkStale
	checkCMCommand // as checkCommand
	checkCall      // a verb has failed without a command; followed by its name
	checkReading   // of a completion channel, from a new site
	checkDatagram
	checkUnacknowledged // followed by an abi.UnacknowledgedCmd
)

//c:export
type checkMessage struct {
	Kind    uint8
	Waits   bool // for a byte in reply
	_       [2]byte
	Site    uint32 // of the call, or of the post of the request that the message is about
	Context uint64 `c:"const void *"`
	QPN     uint32 // if the message is about a QP
	_       [4]byte

	Hello    processHello
	Command  commandResult
	Tracks   trackAddresses
	Refused  refusedPost
	Failed   failedRequest
	Overrun  sendOverflow
	Reads    uint64 // the READs and atomics under way
	Changed  changedBuffer
	Lost     lostMemory
	Stale    staleSGE
	Call     refusedCall
	Datagram datagram
}

//c:export
type (
	processHello struct {
		ID, ParentID              uint64 // the parent's is 0 unless the process was forked from a checked one
		RunDirDevice, RunDirInode uint64
	}

	commandResult struct {
		Memlock                   uint64 // RLIMIT_MEMLOCK, in a registration
		Errno                     uint32
		CommandLength, DataLength uint32
		MayLock                   bool // the process is exempt from that limit
		_                         [3]byte
	}

	// trackAddresses say where the postedRing of each of a QP's queues lies in the process.
	trackAddresses struct{ Sends, Receives uint64 }

	refusedPost struct {
		ID, InlineBytes uint64
		Errno, Handle   uint32
		Opcode          rdma.WROpcode
		SGEs            int32
		Verb            abi.ProgramVerb
		Built           bool // by ibv_wr_*, whose arguments the library does not keep
		Injected        bool // a fault names the verb
		_               [2]byte
	}

	refusedCall struct {
		Errno    uint32
		Injected bool
		_        [3]byte
	}

	// datagram is about to be sent.
	datagram struct {
		ID      uint64
		AH, QPN uint32
	}

	failedRequest struct {
		ID     uint64
		Status uint32
		_      [4]byte
	}

	sendOverflow struct{ Queued, Signalled, Depth uint64 }

	changedBuffer struct {
		ID, Addr, Length uint64
		Received         uint64 // the payload that the QP's completions account for
		GivenBack        bool
		Repeated         bool // as in posted
		_                [6]byte
	}

	lostMemory struct {
		Addr, Length uint64 // the length is 0 if the memory is the program's again
		Key, How     uint32
	}

	staleSGE struct {
		ID       uint64
		SGE      rdma.SGE `c:"struct rxe_sge"`
		Poisoned bool     // only AddressSanitizer knows
		_        [7]byte
	}

	// postedRing holds the posted requests of one queue, from Head up to Tail.
	// The checker reads it through /proc/PID/mem.
	postedRing struct {
		Entries                      uint64 `c:"char *"`
		EntryBytes, Room, Head, Tail uint32
	}

	// posted is a work request whose completion the program has not polled.
	posted struct {
		ID, Hash                          uint64
		Site, Slot                        uint32
		Opcode, SGEs                      uint8
		Empty, Done                       bool
		Signalled, Stale, Hashed, Sampled bool
		Repeated                          bool // the WRITE before or after it has the same target
		_                                 [7]byte
		List                              [0]rdma.SGE `c:"struct rxe_sge"`
	}
)

// The ways in which a program gives memory back, for lostMemory.How.
//
//c:export giving_back
const (
	byFree = iota
	byFreeAndUnmap
	byMunmap
	byMmap
	byMremap
	byMadvDontneed
	byMadvRemove
)
