// Package version tells which build of roced this is.
package version

import "runtime/debug"

// release is set by the linker when a package is built (make VERSION=1.2.3).
var release string

// String returns the release, or else the module version that the Go tool
// recorded: a tag or a commit for go install and for a build in a checkout.
func String() string {
	if release != "" {
		return release
	}
	if info, ok := debug.ReadBuildInfo(); ok && info.Main.Version != "" {
		return info.Main.Version
	}
	return "(devel)"
}
