package uverbs

import (
	"cmp"
	"encoding/binary"
	"math"
	"runtime"

	"golang.org/x/sys/unix"

	"github.com/roced/roced/dataplane"
	"github.com/roced/roced/internal/abi"
	"github.com/roced/roced/internal/nic"
	"github.com/roced/roced/internal/rdma"
)

// Device capabilities, as in ib_user_verbs.h.
const (
	capAutoPathMig     = 1 << 4
	capUDAVPortEnforce = 1 << 6
	capCurQPStateMod   = 1 << 7
	capPortActiveEvent = 1 << 10
	capSysImageGUID    = 1 << 11
	capRNRNAK          = 1 << 12
	capSRQResize       = 1 << 13
	capMemWindow       = 1 << 17
	capXRC             = 1 << 20
	capMemExtensions   = 1 << 21
	capMemWindow2B     = 1 << 24
	capFlushGlobal     = 1 << 38
	capAtomicWrite     = 1 << 40

	deviceCaps = capAutoPathMig | capUDAVPortEnforce | capCurQPStateMod | capPortActiveEvent | capSysImageGUID | capRNRNAK |
		capSRQResize | capMemWindow | capXRC | capMemExtensions | capMemWindow2B | capFlushGlobal | capAtomicWrite
)

// The operations that work on on-demand regions.
const (
	odpSend = 1 << iota
	odpRecv
	odpWrite
	odpRead
	odpAtomic
	odpSRQRecv
	odpFlush
	odpAtomicWrite

	odpUD  = odpSend | odpRecv | odpSRQRecv
	odpUC  = odpUD | odpWrite
	odpRC  = odpUC | odpRead | odpAtomic | odpFlush | odpAtomicWrite
	odpXRC = odpSend | odpSRQRecv | odpWrite | odpRead | odpAtomic
)

const (
	// No vendor's ID: programs turn on vendor features for the IDs that they know.
	noVendor    = 0xffffff
	pageSizes   = 0xfffff000
	atomicHCA   = 1 // atomic among QPs, but not against the CPU
	maxAckDelay = 15

	portCapCM         = 1 << 16
	portCapIPBasedGID = 1 << 26
	portGRHRequired   = 1
	linkLayerEthernet = 2
	physicalDisabled  = 3
	physicalLinkUp    = 5
)

// compVectors is one for each core, as on a NIC, for programs that choose by core. They are all alike.
var compVectors = uint32(runtime.NumCPU())

// speed is an Ethernet speed in InfiniBand's terms.
type speed struct {
	mbps        int
	width, lane uint8
	name        string
}

var speeds = []speed{
	{1000, 1, 1, "2.5 Gb/sec (1X SDR)"},
	{10000, 1, 8, "10 Gb/sec (1X FDR10)"},
	{25000, 1, 32, "25 Gb/sec (1X EDR)"},
	{40000, 2, 8, "40 Gb/sec (4X FDR10)"},
	{50000, 1, 64, "50 Gb/sec (1X HDR)"},
	{100000, 2, 32, "100 Gb/sec (4X EDR)"},
	{200000, 2, 64, "200 Gb/sec (4X HDR)"},
	{math.MaxInt, 2, 128, "400 Gb/sec (4X NDR)"},
}

// knownSpeed takes an unknown speed, as on most virtual links, for 10 Gbit/s.
func knownSpeed(mbps int) int { return cmp.Or(max(mbps, 0), 10000) }

// linkSpeed rounds up.
func linkSpeed(mbps int) speed {
	i := 0
	for speeds[i].mbps < knownSpeed(mbps) {
		i++
	}
	return speeds[i]
}

func (c *context) getContext(abi.ResponseCmd) (abi.GetContextResp, error) {
	if c.started {
		return abi.GetContextResp{}, abi.Errorf(unix.EINVAL, "the connection has a context already")
	}
	c.started = true
	c.call.Sending = []int{c.async.Theirs}
	return abi.GetContextResp{NumCompVectors: compVectors}, nil
}

func (c *context) queryDevice(abi.ResponseCmd) (abi.QueryDeviceResp, error) {
	limits := c.server.config.Ledger.Limits()
	// Programs read these into an int.
	clamp := func(n int) uint32 { return uint32(min(n, math.MaxInt32)) }
	qps, keys := clamp(min(limits.ClientQPs, limits.QPs, c.link.config.Device.Info().Workers*abi.QPSlots)), clamp(min(limits.ClientRegions, limits.Regions))
	objects := clamp(limits.ClientObjects)
	var guid [8]byte
	binary.BigEndian.PutUint64(guid[:], c.link.config.GUID)
	resp := abi.QueryDeviceResp{
		NodeGUID: guid, SysImageGUID: guid, VendorID: noVendor, PhysPortCnt: 1, MaxPKeys: 1,
		DeviceCapFlags: uint32(c.link.capabilities()), AtomicCap: atomicHCA, LocalCAAckDelay: maxAckDelay,
		MaxMRSize: math.MaxUint64, PageSizeCap: pageSizes, MaxMR: keys, MaxMW: keys, MaxPD: objects,
		MaxQP: qps, MaxQPWR: dataplane.MaxWR, MaxSGE: dataplane.MaxSGE, MaxSGERd: dataplane.MaxSGE,
		MaxQPRdAtom: dataplane.MaxRdAtomic, MaxQPInitRdAtom: dataplane.MaxRdAtomic,
		MaxCQ: min(objects, abi.MaxCQs), MaxCQE: dataplane.MaxCQE,
		MaxSRQ: objects, MaxSRQWR: dataplane.MaxWR, MaxSRQSGE: dataplane.MaxSRQSGE,
		MaxAH: objects, MaxMcastGrp: min(objects, maxGroups), MaxMcastQPAttach: min(qps, objects), MaxTotalMcastQPAttach: objects,
	}
	narrowAttributes(c.nic(), &resp)
	resp.MaxResRdAtom = clamp(int(qps) * int(resp.MaxQPRdAtom))
	return resp, nil
}

// queryDeviceEx gives as much of the response as the library knows of.
func (c *context) queryDeviceEx(r abi.Request) ([]byte, error) {
	var cmd abi.ExQueryDeviceCmd
	if err := unmarshalExtended(r.Body, &cmd); err != nil {
		return nil, err
	}
	if cmd.CompMask != 0 {
		return nil, abi.Errorf(unix.EINVAL, "unknown comp_mask %#x", cmd.CompMask)
	}
	resp := abi.ExQueryDeviceResp{DeviceCapFlagsEx: c.link.capabilities(), MaxDMSize: c.deviceBytes()}
	resp.QueryDeviceResp, _ = c.queryDevice(abi.ResponseCmd{})
	if least := binary.Size(resp.QueryDeviceResp) + binary.Size(resp.ExResp); r.Out < least {
		return nil, errNoRoom(least, r.Out)
	}
	if c.client.OnDemand() && c.nic().Has(nic.OnDemand) {
		resp.ODPCaps = abi.ODPCaps{GeneralCaps: abi.ODPSupported | abi.ODPImplicit, RCODPCaps: odpRC, UCODPCaps: odpUC, UDODPCaps: odpUD}
		resp.XRCODPCaps = odpXRC
	}
	if c.nic().Has(nic.Timestamps) {
		resp.TimestampMask, resp.HCACoreClock = math.MaxUint64, abi.ClockKHz
	}
	if c.nic().Has(nic.CQModeration) {
		resp.MaxCQModerationCount, resp.MaxCQModerationPeriod = math.MaxUint16, maxModerationPeriod
	}
	resp.ResponseLength = uint32(min(r.Out, binary.Size(resp)))
	return abi.Marshal(resp)[:resp.ResponseLength], nil
}

func (c *context) queryPort(cmd abi.QueryPortCmd) (abi.QueryPortResp, error) {
	if err := checkPort(cmd.PortNum); err != nil {
		return abi.QueryPortResp{}, err
	}
	port := c.link.currentPort()
	speed := linkSpeed(port.SpeedMbps)
	resp := abi.QueryPortResp{
		State: abi.PortStateDown, PhysState: physicalDisabled, LinkLayer: linkLayerEthernet,
		PortCapFlags: portCapCM | portCapIPBasedGID, Flags: portGRHRequired,
		MaxMTU: uint8(rdma.MTU4096), ActiveMTU: uint8(max(port.MTU, rdma.MTU256)), MaxMsgSz: c.link.config.MaxMessage,
		GIDTblLen: GIDTableLen, PKeyTblLen: 1, MaxVLNum: 1, ActiveWidth: speed.width, ActiveSpeed: speed.lane,
	}
	if port.Active {
		resp.State, resp.PhysState = abi.PortStateActive, physicalLinkUp
	}
	return resp, nil
}

func (c *context) queryPortSpeed(cmd abi.PortSpeedCmd) (resp abi.PortSpeedResp, err error) {
	if port := c.link.currentPort(); port.Active {
		resp.Speed = uint64(knownSpeed(port.SpeedMbps) / 100)
	}
	return resp, cmp.Or(c.nic().Require(nic.PortSpeed), checkPort(uint8(min(cmd.Port, math.MaxUint8))))
}

func checkPort(port uint8) error {
	if port != portNumber {
		return abi.Errorf(unix.EINVAL, "there is no port %d; the device has only port %d", port, portNumber)
	}
	return nil
}
