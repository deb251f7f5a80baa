# roced's configuration. Commented lines show defaults or examples; roced(8)
# lists every key. Check this file with "roced --check", and apply it with
# "systemctl reload roced".

# The Ethernet interfaces to serve RoCEv2 on. Name at least one.
#interface: [eth0]

# Under the packaged unit, members of the group "roced" may use RDMA and read
# roced's state. Those who are also in this group may capture packets, kill QPs
# and reload, as root may.
#admin-group: adm

# auto, native or generic receive through XDP. off uses a UDP socket.
#xdp-mode: auto

# Whether the NIC's driver shares packet memory with roced: auto, on or off.
#zero-copy: auto

# auto leaves a link to its RoCE NIC, if it has one. Or: require, off.
#offload: auto
#offload-drivers: [mlx5, hns]

# Engine threads for each link (0: by the number of CPUs), and CPUs to pin them to.
#workers: 0
#cpus: 2,4-7

# The DSCP of QPs that set no traffic class, and whether packets are ECN-capable.
#dscp: 0
#ecn: true

# Settings for one interface alone.
#links:
#  - interface: eth1
#    xdp-mode: "off"

# Prometheus metrics are always on the admin socket. This serves them on TCP too.
#metrics-listen: 127.0.0.1:9791

# debug, info, warn or error.
#log-level: info
