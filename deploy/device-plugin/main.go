// Command device-plugin offers roced's device to the pods of a Kubernetes node.
//
// It is a module of its own, so that gRPC is no dependency of roced's users. It gives every container the same mounts,
// and keeps no state: roced tells pods apart by their network namespaces.
package main

import (
	"context"
	"errors"
	"flag"
	"fmt"
	"io/fs"
	"log/slog"
	"net"
	"net/http"
	"os"
	"os/signal"
	"path/filepath"
	"strings"
	"sync/atomic"
	"syscall"
	"time"

	"google.golang.org/grpc"
	"google.golang.org/grpc/credentials/insecure"
	api "k8s.io/kubelet/pkg/apis/deviceplugin/v1beta1"
)

const (
	// libraryDir has the preload library and the ld.so.preload that names it, in this image and in a pod's containers.
	libraryDir   = "/usr/lib/roced"
	pollInterval = time.Second
	patience     = 5 * time.Second
)

type plugin struct {
	api.UnimplementedDevicePluginServer

	resource, hostDir, healthURL string
	count                        int
	registered                   atomic.Bool
}

func main() {
	p := new(plugin)
	flag.StringVar(&p.resource, "resource", "rdma/roced", "the `name` under which pods ask for the device")
	flag.IntVar(&p.count, "count", 1000, "how many of the resource the node has")
	flag.StringVar(&p.hostDir, "host-dir", "/var/lib/roced", "the node's `directory` whose lib and run are mounted into containers")
	flag.StringVar(&p.healthURL, "health", "http://127.0.0.1:9791/healthz", "the `URL` that answers while roced serves")
	listen := flag.String("listen", ":9792", "the `address` of the readiness probe, which passes while the plugin is registered")
	flag.Parse()

	ctx, stop := signal.NotifyContext(context.Background(), syscall.SIGINT, syscall.SIGTERM)
	err := p.run(ctx, *listen)
	stop()
	if err != nil {
		slog.Error("cannot run", "err", err)
		os.Exit(1)
	}
}

func (p *plugin) run(ctx context.Context, listen string) error {
	if p.count < 1 || !strings.Contains(p.resource, "/") || !filepath.IsAbs(p.hostDir) {
		return errors.New("-count must be positive, -resource must be like rdma/roced, and -host-dir must be absolute")
	}
	if err := install(libraryDir, filepath.Join(p.hostDir, "lib")); err != nil {
		return fmt.Errorf("installing the preload library on the node: %w", err)
	}
	probes, err := net.Listen("tcp", listen)
	if err != nil {
		return err
	}
	server := &http.Server{ReadHeaderTimeout: patience, Handler: http.HandlerFunc(func(w http.ResponseWriter, _ *http.Request) {
		if !p.registered.Load() {
			http.Error(w, "not registered with the kubelet", http.StatusServiceUnavailable)
		}
	})}
	defer server.Close()
	go server.Serve(probes) //nolint:errcheck // it ends with Close

	for ctx.Err() == nil {
		if err := p.serve(ctx); err != nil {
			slog.Warn("cannot register with the kubelet; trying again", "err", err)
			pause(ctx)
		}
	}
	return nil
}

// install copies a directory's files. Each takes its place in one step, since programs load them at any moment.
func install(from, to string) error {
	files, err := os.ReadDir(from)
	if err != nil {
		return err
	}
	if err := os.MkdirAll(to, 0o755); err != nil {
		return err
	}
	for _, file := range files {
		content, err := os.ReadFile(filepath.Join(from, file.Name()))
		if err != nil {
			return err
		}
		temporary := filepath.Join(to, ".new")
		if err := os.WriteFile(temporary, content, 0o644); err != nil {
			return err
		}
		if err := os.Rename(temporary, filepath.Join(to, file.Name())); err != nil {
			return err
		}
	}
	return nil
}

// serve registers the plugin, and returns when its socket is gone. A kubelet removes all plugins' sockets as it starts.
func (p *plugin) serve(ctx context.Context) error {
	endpoint := strings.ReplaceAll(p.resource, "/", "-") + ".sock"
	socket := filepath.Join(api.DevicePluginPath, endpoint)
	if err := os.Remove(socket); err != nil && !errors.Is(err, fs.ErrNotExist) {
		return err
	}
	listener, err := net.Listen("unix", socket)
	if err != nil {
		return err
	}
	server := grpc.NewServer()
	api.RegisterDevicePluginServer(server, p)
	defer server.Stop()
	go server.Serve(listener) //nolint:errcheck // it ends with Stop

	if err := p.register(ctx, endpoint); err != nil {
		return err
	}
	slog.Info("registered", "resource", p.resource, "count", p.count)
	p.registered.Store(true)
	defer p.registered.Store(false)
	for pause(ctx) {
		if _, err := os.Stat(socket); errors.Is(err, fs.ErrNotExist) {
			break
		}
	}
	return nil
}

func (p *plugin) register(ctx context.Context, endpoint string) error {
	kubelet, err := grpc.NewClient("unix://"+api.KubeletSocket, grpc.WithTransportCredentials(insecure.NewCredentials()))
	if err != nil {
		return err
	}
	defer kubelet.Close()
	ctx, cancel := context.WithTimeout(ctx, patience)
	defer cancel()
	_, err = api.NewRegistrationClient(kubelet).Register(ctx, &api.RegisterRequest{Version: api.Version, Endpoint: endpoint, ResourceName: p.resource})
	return err
}

// pause waits for pollInterval, and reports whether to go on.
func pause(ctx context.Context) bool {
	select {
	case <-ctx.Done():
		return false
	case <-time.After(pollInterval):
		return true
	}
}

// GetDevicePluginOptions asks for none of the optional calls.
func (*plugin) GetDevicePluginOptions(context.Context, *api.Empty) (*api.DevicePluginOptions, error) {
	return new(api.DevicePluginOptions), nil
}

// ListAndWatch reports the devices as healthy while roced serves. Pods that have one keep it meanwhile.
func (p *plugin) ListAndWatch(_ *api.Empty, stream grpc.ServerStreamingServer[api.ListAndWatchResponse]) error {
	for reported := ""; reported == "" || pause(stream.Context()); {
		health := p.health()
		if health == reported {
			continue
		}
		list := new(api.ListAndWatchResponse)
		for i := range p.count {
			list.Devices = append(list.Devices, &api.Device{ID: fmt.Sprint(i), Health: health})
		}
		if err := stream.Send(list); err != nil {
			return err
		}
		slog.Info("reported", "health", health)
		reported = health
	}
	return nil
}

func (p *plugin) health() string {
	response, err := (&http.Client{Timeout: patience}).Get(p.healthURL)
	if err != nil {
		return api.Unhealthy
	}
	defer response.Body.Close()
	if response.StatusCode != http.StatusOK {
		return api.Unhealthy
	}
	return api.Healthy
}

// Allocate gives containers the library and the way to roced. Unlike LD_PRELOAD, ld.so.preload leaves the image's own
// value of that variable alone, and also reaches programs that sshd starts.
func (p *plugin) Allocate(_ context.Context, request *api.AllocateRequest) (*api.AllocateResponse, error) {
	response := new(api.AllocateResponse)
	for range request.ContainerRequests {
		response.ContainerResponses = append(response.ContainerResponses, &api.ContainerAllocateResponse{Mounts: []*api.Mount{
			{ContainerPath: "/run/roced", HostPath: filepath.Join(p.hostDir, "run"), ReadOnly: true},
			{ContainerPath: libraryDir, HostPath: filepath.Join(p.hostDir, "lib"), ReadOnly: true},
			{ContainerPath: "/etc/ld.so.preload", HostPath: filepath.Join(p.hostDir, "lib/ld.so.preload"), ReadOnly: true},
		}})
	}
	return response, nil
}
