apiVersion: v2
name: roced
description: An RDMA device for pods, on nodes that have no RDMA NIC
type: application
version: 0.1.0
home: https://github.com/roced/roced
