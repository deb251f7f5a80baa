package hardware

import "github.com/roced/roced/internal/abi"

// The structs of libibverbs and librdmacm on 64-bit Linux, so that building needs
// no RDMA headers. Those that the libraries allocate stop after the last field that
// we read. TestStructsMatchHeaders holds every tag against the real headers.

type cContext struct {
	_           [8]uintptr
	allocMW     function `c:"ops.alloc_mw"`
	bindMW      function `c:"ops.bind_mw"`
	deallocMW   function `c:"ops.dealloc_mw"`
	_           uintptr
	pollCQ      function `c:"ops.poll_cq"`
	armCQ       function `c:"ops.req_notify_cq"`
	_           [7]uintptr
	postSRQRecv function `c:"ops.post_srq_recv"`
	_           [4]uintptr
	postSend    function `c:"ops.post_send"`
	postRecv    function `c:"ops.post_recv"`
	_           [5]uintptr
	_           int32
	asyncFD     int32 `c:"async_fd"`
}

// queryDeviceBefore is how far before a context its query_device_ex lies.
const queryDeviceBefore = 13 * 8

type cDeviceAttr struct {
	_             [112]byte
	maxWR         int32 `c:"orig_attr.max_qp_wr"`
	_             int32
	maxSGE        int32 `c:"orig_attr.max_sge"`
	_             [2]int32
	maxCQE        int32 `c:"orig_attr.max_cqe"`
	_             [2]int32
	maxPeerReads  int32 `c:"orig_attr.max_qp_rd_atom"`
	_             [2]int32
	maxReads      int32 `c:"orig_attr.max_qp_init_rd_atom"`
	_             [80]byte
	onDemandFlags uint64 `c:"odp_caps.general_caps"`
	_             [152]byte
}

type cPortAttr struct {
	state      uint32 `c:"state"`
	_          uint32
	activeMTU  uint32 `c:"active_mtu"`
	gidRows    int32  `c:"gid_tbl_len"`
	_          uint32
	maxMessage uint32 `c:"max_msg_sz"`
	_          [28]byte
}

type cGIDEntry struct {
	gid    [16]byte `c:"gid"`
	index  uint32   `c:"gid_index"`
	port   uint32   `c:"port_num"`
	typ    uint32   `c:"gid_type"`
	netdev uint32   `c:"ndev_ifindex"`
}

type cAsyncEvent struct {
	element uintptr `c:"element"`
	typ     uint32  `c:"event_type"`
}

type cChannel struct {
	_  uintptr
	fd int32 `c:"fd"`
}

type cMR struct {
	_    [36]byte
	lkey uint32 `c:"lkey"`
	rkey uint32 `c:"rkey"`
}

type cMW struct {
	_    [2]uintptr
	rkey uint32 `c:"rkey"`
}

type cCQ struct {
	_     [28]byte
	depth int32 `c:"cqe"`
}

type cQP struct {
	_      [52]byte
	number uint32 `c:"qp_num"`
}

type cAHAttr struct {
	_            [0]uint64 // a GID is aligned like this
	gid          [16]byte  `c:"grh.dgid"`
	flowLabel    uint32    `c:"grh.flow_label"`
	gidIndex     uint8     `c:"grh.sgid_index"`
	hopLimit     uint8     `c:"grh.hop_limit"`
	trafficClass uint8     `c:"grh.traffic_class"`
	_            [3]byte
	sl           uint8 `c:"sl"`
	_            [2]byte
	global       uint8 `c:"is_global"`
	port         uint8 `c:"port_num"`
}

type cSRQAttr struct {
	maxWR  uint32 `c:"max_wr"`
	maxSGE uint32 `c:"max_sge"`
	limit  uint32 `c:"srq_limit"`
}

type cSRQInit struct {
	_    uintptr
	attr cSRQAttr `c:"attr"`
}

type cQPInit struct {
	_          uintptr
	sendCQ     uintptr `c:"send_cq"`
	recvCQ     uintptr `c:"recv_cq"`
	srq        uintptr `c:"srq"`
	maxSendWR  uint32  `c:"cap.max_send_wr"`
	maxRecvWR  uint32  `c:"cap.max_recv_wr"`
	maxSendSGE uint32  `c:"cap.max_send_sge"`
	maxRecvSGE uint32  `c:"cap.max_recv_sge"`
	maxInline  uint32  `c:"cap.max_inline_data"`
	typ        uint32  `c:"qp_type"`
	_          int32
}

type cQPAttr struct {
	state         uint32 `c:"qp_state"`
	_             uint32
	pathMTU       uint32 `c:"path_mtu"`
	_             uint32
	qkey          uint32 `c:"qkey"`
	recvPSN       uint32 `c:"rq_psn"`
	sendPSN       uint32 `c:"sq_psn"`
	destQP        uint32 `c:"dest_qp_num"`
	access        uint32 `c:"qp_access_flags"`
	_             [5]uint32
	address       cAHAttr `c:"ah_attr"`
	_             cAHAttr
	pkeyIndex     uint16 `c:"pkey_index"`
	_             uint16
	notifyDrained bool  `c:"en_sqd_async_notify"`
	draining      bool  `c:"sq_draining"`
	maxReads      uint8 `c:"max_rd_atomic"`
	maxPeerReads  uint8 `c:"max_dest_rd_atomic"`
	minRNRTimer   uint8 `c:"min_rnr_timer"`
	port          uint8 `c:"port_num"`
	timeout       uint8 `c:"timeout"`
	retryCount    uint8 `c:"retry_cnt"`
	rnrRetry      uint8 `c:"rnr_retry"`
	_             [2]uint32
}

// cWR is how a send and a receive both begin.
type cWR struct {
	id    uint64  `c:"wr_id"`
	next  uintptr `c:"next"`
	sgl   uintptr `c:"sg_list"`
	spans int32   `c:"num_sge"`
	// A receive has padding here.
	opcode uint32
}

type cSendWR struct {
	cWR
	flags uint32    `c:"send_flags"`
	imm   uint32    `c:"imm_data"`
	args  [4]uint64 `c:"wr"` // see StageSend
	_     uint64
	mw    uintptr   `c:"bind_mw.mw"`
	mwKey uint32    `c:"bind_mw.rkey"`
	bind  cBindInfo `c:"bind_mw.bind_info"`
}

type cBindInfo struct {
	mr     uintptr `c:"mr"`
	addr   uint64  `c:"addr"`
	length uint64  `c:"length"`
	access uint32  `c:"mw_access_flags"`
}

type cMWBind struct {
	id    uint64    `c:"wr_id"`
	flags uint32    `c:"send_flags"`
	bind  cBindInfo `c:"bind_info"`
}

type cWC struct {
	id       uint64 `c:"wr_id"`
	status   uint32 `c:"status"`
	opcode   uint32 `c:"opcode"`
	_        uint32
	length   uint32 `c:"byte_len"`
	imm      uint32 `c:"imm_data"`
	qp       uint32 `c:"qp_num"`
	sourceQP uint32 `c:"src_qp"`
	flags    uint32 `c:"wc_flags"`
	_        uint64
}

type cCMID struct {
	context uintptr `c:"verbs"`
	_       [3]uintptr
	local   abi.UCMSockaddr `c:"route.addr.src_sin6"`
	_       [100]byte
	remote  abi.UCMSockaddr `c:"route.addr.dst_sin6"`
}

type cConnParam struct {
	data               uintptr `c:"private_data"`
	dataLen            uint8   `c:"private_data_len"`
	responderResources uint8   `c:"responder_resources"`
	initiatorDepth     uint8   `c:"initiator_depth"`
	flowControl        uint8   `c:"flow_control"`
	retryCount         uint8   `c:"retry_count"`
	rnrRetryCount      uint8   `c:"rnr_retry_count"`
	srq                bool    `c:"srq"`
	qp                 uint32  `c:"qp_num"`
}

type cUDParam struct {
	_       [2]uintptr // the private data, as in cConnParam
	address cAHAttr    `c:"ah_attr"`
	qp      uint32     `c:"qp_num"`
	qkey    uint32     `c:"qkey"`
}

type cCMEvent struct {
	id       uintptr    `c:"id"`
	listener uintptr    `c:"listen_id"`
	typ      uint32     `c:"event"`
	status   int32      `c:"status"`
	param    cConnParam `c:"param.conn"` // or a cUDParam
}
