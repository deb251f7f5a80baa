# Gives a container the devices of the host's roced: podman run --device rdma/roced=host
cdiVersion: 0.5.0
kind: rdma/roced
devices:
  - name: host
    containerEdits:
      mounts:
        - {hostPath: /run/roced, containerPath: /run/roced, options: [bind, ro]}
        - {hostPath: /usr/lib/roced, containerPath: /usr/lib/roced, options: [bind, ro]}
        - {hostPath: /usr/lib/roced/ld.so.preload, containerPath: /etc/ld.so.preload, options: [bind, ro]}
