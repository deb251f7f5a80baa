//go:build soak

package install

import (
	"testing"

	"github.com/roced/roced/tests/testnet"
)

// images builds two archives: roced's own image, and localhost/app, which has some of this machine's programs and nothing of roced's.
func images(t *testing.T, h *testnet.Host) (roced, app string) {
	dir := testnet.Dir(t)
	h.Run("cd", testnet.Quote(testnet.Path(t, ".")), "; make -s image VERSION="+release, "DIST="+dir, `
		root=`+dir+`/root
		mkdir -p $root/{usr/{bin,lib,lib64},tmp}; chmod 1777 $root/tmp; ln -s usr/{bin,lib,lib64} $root
		programs=$(echo /usr/bin/{sh,bash,env,cat,grep,sleep,ib_write_bw,ibv_devinfo,ibv_rc_pingpong} /usr/lib/*/libibverbs/librxe-*.so)
		cp -L --parents $programs $(ldd $programs | grep -o '[[:space:]]/[^ ]*') /usr/lib/$(cc -dumpmachine)/lib{dl.so.2,pthread.so.0} /etc/libibverbs.d/rxe.driver $root
		cp`, testnet.BuildC(t, "tests/install/testdata/reopen.c", "-libverbs"), `$root/usr/bin
		scripts/image $root / localhost/app:latest`, dir+"/app.tar --config.cmd sleep --config.cmd infinity")
	return dir + "/roced-image-*.tar", dir + "/app.tar"
}

// podNetwork gives containers addresses in 10.88.0.0/24 on a bridge, with no NAT.
const podNetwork = `
mkdir -p /etc/cni/net.d; rm -f /etc/cni/net.d/*
echo '{"cniVersion": "0.4.0", "name": "pods", "plugins": [{"type": "bridge", "bridge": "pods0", "isGateway": true,
	"ipam": {"type": "host-local", "subnet": "10.88.0.0/24", "routes": [{"dst": "0.0.0.0/0"}]}}]}' >/etc/cni/net.d/pods.conflist
`

// TestSoakContainersPodman runs the recipes of docs/containers.md under podman's default seccomp profile and capabilities.
func TestSoakContainersPodman(t *testing.T) {
	h, peer := testnet.Pair(t, testnet.Link{})
	roced, app := images(t, h)
	testnet.Product(t)
	peer.Roced()
	server := peer.Start("rocectl run -- ibv_rc_pingpong -g 1 -n 20 -c")
	output := h.Run(sandbox(t, "-c", podNetwork+`
		unset ROCED_RUN_DIR
		# The test may not be allowed to raise its limits, and there is no systemd.
		echo 'containers.default_ulimits = []
			network = {network_backend = "cni", default_network = "pods"}
			engine = {cgroup_manager = "cgroupfs", events_logger = "none"}' >/etc/containers/containers.conf
		podman load -q -i `+roced+`; podman load -q -i `+app+`
		run() { podman run --rm --pull never "$@"; }
		step() { echo "== $1"; }

		step image; run localhost/roced rocectl demo --duration 50ms
		mkdir /run/context; echo -e 'FROM localhost/app\nCOPY --from=localhost/roced /usr /usr' >/run/context/Containerfile
		podman build -q -t with-roced /run/context >/dev/null

		step lab; run with-roced rocectl lab -- sh -c 'grep -E "^(Seccomp|CapBnd):" /proc/1/status
			ibv_rc_pingpong -g 1 -n 21 -c & until ibv_rc_pingpong -g 1 -n 21 -c localhost; do sleep .1; done; wait $!'
		step cluster; run --user 1000 --security-opt seccomp=unconfined --security-opt unmask=ALL with-roced rocectl lab --hosts 2 -- rocectl lab exec h2 -- rocectl link

		step pair; podman run -d --name server with-roced rocectl run --interface eth0 -- ibv_rc_pingpong -g 1 -n 22 -c
		server=$(podman inspect -f '{{.NetworkSettings.IPAddress}}' server)
		run with-roced rocectl run --interface eth0 -- sh -c "for _ in 1 2 3 4 5 6 7 8 9; do ibv_rc_pingpong -g 1 -n 22 -c $server && exit; sleep 1; done; exit 1"
		[[ $(podman wait server) == 0 ]]

		step device; tree=`+testnet.Quote(testnet.Path(t, "."))+`
		cp -R "$tree"/build/image-$(dpkg --print-architecture)/usr/{bin,lib} /usr/
		install -D "$tree/deploy/cdi.yaml" /etc/cdi/roced.yaml
		/usr/bin/roced --interface eth0 --xdp-mode off &
		until rocectl link 2>/dev/null; do sleep .1; done
		run --device rdma/roced=host --network host --user 1000 --read-only localhost/app ibv_rc_pingpong -g 1 -n 20 -c `+peer.Addr4.String()))
	t.Log(output)
	matches(t, output, `^  FETCH_ADD .* verified$`, `^Seccomp:\s+2$`, `^CapBnd:\s+0{8}[08]00[04][02]5fb$`,
		`^21 iters in`, ` ACTIVE .* memory `, `remote address: .*:10\.88\.0\.\d+$`, `^22 iters in`, `^20 iters in`)
	server.Wait()
}
