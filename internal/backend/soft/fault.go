package soft

import (
	"golang.org/x/sys/unix"

	"github.com/roced/roced/internal/abi"
	"github.com/roced/roced/internal/cause"
)

// injected returns the error that a fault gives to a verb which runs in this process.
func (d *device) injected(verb abi.ProgramVerb, handle uint32) error {
	if !d.bells.Faulty(verb) {
		return nil
	}
	return d.askFault(verb, handle)
}

func (d *device) askFault(verb abi.ProgramVerb, handle uint32) error {
	var resp abi.AskFaultResp
	_ = d.call(abi.CmdAskFault, abi.AskFaultCmd{Verb: verb, Handle: handle}, &resp) // a daemon that has gone has no faults
	if resp.Errno == 0 {
		return nil
	}
	return &cause.Cause{Kind: cause.Injected, Errno: unix.Errno(resp.Errno)}
}
