package abi

import (
	"cmp"
	"os"
)

// Setting returns one of roced's environment variables. A process in a lab finds them even after its environment was cleared.
func Setting(variable string) string {
	value := os.Getenv(variable)
	if value == "" {
		value, _ = os.Readlink(LabSettingsDir + "/" + variable) // outside a lab there is none
	}
	return value
}

// RunDir returns the run directory of the node that this process is to use.
func RunDir() string { return cmp.Or(Setting(RunDirEnv), DefaultRunDir) }
