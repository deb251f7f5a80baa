// Package hardware is the back end for the kernel's RoCE devices, such as mlx5
// and hns. It loads libibverbs and librdmacm when a device is first opened, so
// the vendor's provider writes the work requests and reads the completions.
package hardware

import (
	"errors"
	"os"
	"path/filepath"
	"strings"

	"github.com/roced/roced/internal/backend"
)

// port is the one that we use. mlx5 and hns make a device for each of theirs.
const port = 1

// Provider reaches the kernel's devices.
type Provider struct {
	// WithRoced takes in roced's devices too, which a lab shows in /sys and the preload library serves.
	WithRoced bool
}

// Devices lists the devices whose port is RoCE. It loads no library on a host that has none.
func (p Provider) Devices() ([]backend.DeviceInfo, error) {
	dirs, _ := filepath.Glob("/sys/class/infiniband/*") // the pattern is valid
	var infos []backend.DeviceInfo
	for _, dir := range dirs {
		read := func(name string) string {
			text, _ := os.ReadFile(filepath.Join(dir, name)) // a device that lacks the file is left out
			return strings.TrimSpace(string(text))
		}
		// iWARP is Ethernet too, but an RNIC and not a channel adapter.
		if read("ports/1/link_layer") == "Ethernet" && strings.HasSuffix(read("node_type"), "CA") && (p.WithRoced || read("hca_type") != "roced") {
			name := filepath.Base(dir)
			infos = append(infos, backend.DeviceInfo{Name: name, Interface: read("ports/1/gid_attrs/ndevs/0"), Key: backend.DeviceKey{Name: name}, Hardware: true})
		}
	}
	if len(infos) == 0 {
		return nil, errors.New("the kernel has no RoCE device")
	}
	if err := loadVerbs(); err != nil {
		return nil, err
	}
	return infos, nil
}
