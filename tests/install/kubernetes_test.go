//go:build soak

package install

import (
	"encoding/json"
	"fmt"
	"os"
	"path/filepath"
	"regexp"
	"strings"
	"syscall"
	"testing"

	"go.yaml.in/yaml/v3"

	"github.com/roced/roced/tests/testnet"
)

// startNode starts containerd, and a kubelet with no API server, which runs the pods in $dir/pods. It restarts one that ends.
const startNode = podNetwork + `
mkdir -p /etc/containerd; cat >/etc/containerd/config.toml <<END
version = 2
[plugins."io.containerd.grpc.v1.cri"]
sandbox_image = "localhost/app:latest"
restrict_oom_score_adj = true
cni.bin_dir = "/usr/lib/cni"
END
cat >/run/kubelet.yaml <<END
apiVersion: kubelet.config.k8s.io/v1beta1
kind: KubeletConfiguration
staticPodPath: $dir/pods
podLogsDir: $dir/logs
fileCheckFrequency: 1s
containerRuntimeEndpoint: unix:///run/containerd/containerd.sock
enableServer: false
address: 127.0.0.1
readOnlyPort: 10255
authentication: {webhook: {enabled: false}}
authorization: {mode: AlwaysAllow}
failSwapOn: false
oomScoreAdj: 0
protectKernelDefaults: true
makeIPTablesUtilChains: false
localStorageCapacityIsolation: false
evictionHard: {memory.available: 1Mi}
END
# The kubelet insists on these settings, and the sandbox may not change them.
for setting in vm/overcommit_memory=1 vm/panic_on_oom=0 kernel/panic=10 kernel/panic_on_oops=1 kernel/keys/root_max{keys=1000000,bytes=25000000}; do
	echo ${setting#*=} >/run/${setting##*/}
	mount --bind /run/${setting##*/} /proc/sys/${setting%=*}
done
containerd >$dir/containerd.log 2>&1 &
until [[ -S /run/containerd/containerd.sock ]]; do sleep .1; done
for archive in $archives; do ctr -n k8s.io images import $archive; done
for start in first second; do
	"$kubelet" --config /run/kubelet.yaml --hostname-override node >>$dir/kubelet.log 2>&1 &
	until [[ -e $dir/stop-$start ]]; do kill -0 $!; sleep .2; done
	kill $!; wait $! || :
done`

// workload is a pod with no privilege. It takes the name, and then the script.
const workload = `
apiVersion: v1
kind: Pod
metadata: {name: %s}
spec:
  restartPolicy: Never
  containers:
    - name: app
      image: localhost/app:latest
      imagePullPolicy: Never
      command: [bash, -ec, %q]
      resources:
        limits: {rdma/roced: 1}
      securityContext:
        runAsUser: 1000
        runAsNonRoot: true
        allowPrivilegeEscalation: false
        readOnlyRootFilesystem: true
        capabilities: {drop: [ALL]}
        seccompProfile: {type: RuntimeDefault}
`

// podOfChart returns the pod that the chart's DaemonSet would make.
func podOfChart(t *testing.T, h *testnet.Host, helm, flags string) string {
	chart := testnet.Quote(testnet.Path(t, "deploy/helm/roced"))
	h.Run(helm, "lint --strict", chart, flags)
	var daemonSet struct {
		Spec struct{ Template map[string]any }
	}
	testnet.Check(t, yaml.Unmarshal([]byte(h.Run(helm, "template roced", chart, flags)), &daemonSet))
	pod := daemonSet.Spec.Template
	pod["apiVersion"], pod["kind"] = "v1", "Pod"
	pod["metadata"].(map[string]any)["name"] = "roced"
	text, err := json.Marshal(pod)
	testnet.Check(t, err)
	return string(text)
}

// readyPod returns the address of roced's pod once its probes pass, and else "".
func readyPod(t *testing.T, h *testnet.Host) string {
	for _, pod := range parse[struct {
		Items []struct {
			Metadata struct{ Name string }
			Status   struct {
				PodIP             string
				ContainerStatuses []struct{ Ready bool }
			}
		}
	}](t, h.Run("curl -s --noproxy '*' http://127.0.0.1:10255/pods")).Items {
		if s := pod.Status.ContainerStatuses; pod.Metadata.Name == "roced-node" && len(s) == 2 && s[0].Ready && s[1].Ready {
			return pod.Status.PodIP
		}
	}
	return ""
}

func TestSoakContainersKubernetes(t *testing.T) {
	bin := testnet.Conda(t, "kubernetes", "kubernetes-node=1.34", "kubernetes-helm") + "/bin/"
	testnet.Product(t)
	h, other := testnet.Pair(t, testnet.Link{})
	roced, app := images(t, h)
	dir := testnet.Dir(t)
	h.Run("mkdir", dir+"/pods", dir+"/logs; ip route add default via", other.Addr4)
	other.Run("ip route add 10.88.0.0/24 via", h.Addr4)
	add := func(name, manifest string) {
		testnet.Check(t, os.WriteFile(dir+"/new", []byte(manifest), 0o644))
		testnet.Check(t, os.Rename(dir+"/new", dir+"/pods/"+name))
	}
	add("roced", podOfChart(t, h, bin+"helm", ""))
	node := h.Start("exec", sandbox(t, "-c", fmt.Sprintf("dir=%s kubelet=%q archives='%s %s'", dir, bin+"kubelet", roced, app)+startNode))
	t.Cleanup(func() {
		if t.Failed() {
			logs, _ := h.Try("cd", dir, "; tail -n 30 *.log logs/*/*/*")
			t.Log(logs)
		}
		node.Signal(syscall.SIGTERM) // lets the sandbox remove its cgroups
		node.Result()
	})
	// await returns the match for a pattern in the logs of a container.
	await := func(pod, container, pattern string) (match []string) {
		t.Helper()
		node.Until(pod+" to log "+pattern, func() bool {
			files, _ := filepath.Glob(fmt.Sprintf("%s/logs/*_%s-node_*/%s/*.log", dir, pod, container))
			for _, file := range files {
				if text, _ := os.ReadFile(file); match == nil { // the kubelet removes old logs
					match = regexp.MustCompile(pattern).FindStringSubmatch(string(text))
				}
			}
			return match != nil
		})
		return match
	}
	const healthy = `reported health=Healthy`
	await("roced", "device-plugin", healthy)

	add("server", fmt.Sprintf(workload, "server", "ibv_devinfo -v | grep GID; ib_write_bw -R -n 100; ib_write_bw -n 100; reopen; ibv_devinfo"))
	address := await("server", "app", `::ffff:(10\.88\.0\.\d+)`)[1]
	add("client", fmt.Sprintf(workload, "client", "until ib_write_bw -R -n 100 "+address+"; do sleep .2; done"))
	t.Log(await("client", "app", `F +65536 +100 +[\d.]+ +[\d.]+`)[0])

	// Another machine reaches the pod through the node.
	other.Roced()
	matches(t, other.Run("until rocectl run -- ib_write_bw -n 100", address, "; do sleep .2; done"), `^ +65536 +100 `)

	await("server", "app", `holding QP`)
	node.Until("the probes pass", func() bool { return readyPod(t, h) != "" })
	matches(t, h.Run("curl -s --noproxy '*' http://"+readyPod(t, h)+":9791/metrics"),
		`^roced_queue_pairs\{address="`+strings.ReplaceAll(address, ".", `\.`)+`",.* 1$`)

	// As in an upgrade, a new pod takes the place of roced's.
	add("roced", podOfChart(t, h, bin+"helm", "--set rdmaHcaMax=999"))
	await("roced", "device-plugin", `(?s)count=999.*`+healthy)
	await("server", "app", `(?s)opened again.*PORT_ACTIVE`)

	// The plugin also registers with a kubelet that has restarted.
	h.Run("touch", dir+"/stop-first")
	await("roced", "device-plugin", `(?s)count=999.*count=999.*`+healthy)
	add("late", fmt.Sprintf(workload, "late", "ibv_devinfo"))
	await("late", "app", `PORT_ACTIVE`)
}
