package testnet

import (
	"fmt"
	"path"
	"path/filepath"
	"strings"
)

// Arm64PageKiB is the size of an arm64 guest's pages.
const Arm64PageKiB = 16

// arm64Folder, in the scratch folder, is to arm64 guests what "bin" is to the other hosts.
const arm64Folder = "arm64"

// Arm64Root returns the folder that has Debian's programs and libraries for arm64.
func Arm64Root(t T) string {
	t.Helper()
	return filepath.Join(fillCache(t, Quote(Path(t, "tests/tools/arm64-root"))), "root")
}

// BuildArm64C is [BuildC] for an arm64 system whose pages have that size, which the file gets as PAGE_BYTES.
func BuildArm64C(t T, pageKiB int, file string, flags ...string) string {
	t.Helper()
	name := fmt.Sprintf("%s-arm64-%dk", strings.TrimSuffix(path.Base(file), ".c"), pageKiB)
	// The root has no packages for development, so the libraries go by their full names.
	flags = append([]string{fmt.Sprintf("-DPAGE_BYTES=%d -L%s/usr/lib/aarch64-linux-gnu", pageKiB<<10, Quote(Arm64Root(t))),
		"-Wl,--allow-shlib-undefined"}, flags...)
	return compileC(t, "aarch64-linux-gnu-gcc", arm64Folder, name, file, flags)
}

// buildForArm64Guest returns the guest's agent, and the .deb that make package builds.
func buildForArm64Guest(t T) (agent, deb string) {
	t.Helper()
	dir := buildInto(t, arm64Folder, "arm64-guest", `
		GOARCH=arm64 CGO_ENABLED=0 go build -buildvcs=false -o "$out"/ ./tests/tools/guest-agent
		make -s package ARCH=arm64 DIST="$out" PACKAGE="$out.package"
		mv "$out"/roced_*.deb "$out"/roced.deb
		rm "$out"/*.rpm`)
	return filepath.Join(dir, "guest-agent"), filepath.Join(dir, "roced.deb")
}
