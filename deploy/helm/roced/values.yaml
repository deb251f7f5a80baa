# The image that `make image` builds, in a registry that your nodes can reach.
image:
  repository: localhost/roced
  tag: latest
  pullPolicy: IfNotPresent
imagePullSecrets: []

# These three mean what they do for the RDMA shared device plugin. Pods ask for resourcePrefix/resourceName.
resourcePrefix: rdma
resourceName: roced
rdmaHcaMax: 1000

# The interfaces to serve, by their names inside a pod. Add net1 for a second network of Multus,
# or the nodes' own interface for pods with hostNetwork.
interfaces: [eth0]

# More of roced's settings, by the keys of its configuration file. Each applies to one pod.
settings:
  xdp-mode: "off"
  offload: "off"
  workers: 1

# The directory of each node that holds the preload library and roced's socket. It must allow programs to be run.
hostDir: /var/lib/roced

# The port of roced's metrics and probes.
metrics:
  port: 9791

# A limit on roced's CPU would stall every pod's transfers at once, so there is none.
resources:
  roced:
    requests: {cpu: 250m, memory: 128Mi}
    limits: {memory: 2Gi}
  plugin:
    requests: {cpu: 10m, memory: 32Mi}
    limits: {cpu: 200m, memory: 128Mi}

priorityClassName: system-node-critical
nodeSelector:
  kubernetes.io/os: linux
tolerations: []
