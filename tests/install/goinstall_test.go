package install

import (
	"testing"

	"github.com/roced/roced/tests/testnet"
)

// publish makes the source tree a tagged git repository, which Go takes for the
// real one. An overlay keeps that release out of the module cache, whose other
// modules stay at their paths, so that the build cache still serves.
const publish = `
unset GOFLAGS
export GOPRIVATE=github.com/roced GOPROXY=off GOSUMDB=off GOBIN=$work/bin GIT_CONFIG_GLOBAL=$work/gitconfig
git config --global url."file://$work/roced".insteadOf https://github.com/roced/roced
git config --global user.name test
git config --global user.email test@example.invalid
git init -q "$work/roced"
(cd "$tree" && git --git-dir "$work/roced/.git" --work-tree . add -A)
git -C "$work/roced" commit -qm release
# Go's caches take a version's files for fixed, so the version follows from the files.
version=v0.99.$((0x$(git -C "$work/roced" rev-parse --short=12 HEAD^{tree})))
git -C "$work/roced" tag "$version"

cache=$(go env GOMODCACHE)
mkdir "$work/overlay"
mount -t tmpfs overlay "$work/overlay"
mkdir "$work"/overlay/{upper,work}
mount -t overlay -o "lowerdir=$cache,upperdir=$work/overlay/upper,workdir=$work/overlay/work" modules "$cache"
cd "$work"
`

func TestGoInstallAndImport(t *testing.T) {
	t.Parallel()
	work := testnet.Dir(t)
	a, b := testnet.Pair(t, testnet.Link{})
	a.Run("work="+work, "tree="+testnet.Quote(testnet.Path(t, ".")), "unshare -m bash -ec", testnet.Quote(publish+`
		go install -ldflags=-s github.com/roced/roced/cmd/{roced,rocectl}@$version
		cp -R "$tree/tests/install/testdata/consumer" .
		cd consumer
		go mod init example.com/consumer
		go mod edit -require github.com/roced/roced@$version
		CGO_ENABLED=0 go install -mod=mod .`))

	matches(t, a.Run(work+"/bin/roced --version;", work+"/bin/rocectl --version"), `^roced version v0.99.\d+$`, `^rocectl version v0.99.\d+$`)
	checkDemo(t, work+"/bin/rocectl")
	b.Roced()
	matches(t, b.Run(work+"/bin/consumer"), `^rxe_roced0 eth0$`)
}
