"""A real Ray cluster of two nodes on loopback. It prints its address, and lasts until its standard input closes."""

import sys

from qtool.batch.cluster import private_ray

with private_ray():
    from ray.cluster_utils import Cluster

    node = {"num_cpus": 1, "memory": 2 << 30, "object_store_memory": 10**8, "node_ip_address": "127.0.0.1"}
    cluster = Cluster(initialize_head=True, head_node_args=node | {"include_dashboard": False})
    cluster.add_node(**node)
print(cluster.address, flush=True)
sys.stdin.read()
cluster.shutdown()
