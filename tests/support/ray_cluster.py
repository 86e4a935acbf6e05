"""A Ray cluster on this machine. Prints its address, then adds or removes a node for each line."""

import os
import sys

from ray.cluster_utils import Cluster

os.environ["RAY_TMPDIR"] = os.environ["HOME"]

SMALL = {"object_store_memory": 80 * 2**20, "node_ip_address": "127.0.0.1"}

head = {"num_cpus": 1, "include_dashboard": False, **SMALL}
cluster = Cluster(initialize_head=True, head_node_args=head)
nodes = [cluster.add_node(num_cpus=1, **SMALL)]
print("address", cluster.address, flush=True)
for line in sys.stdin:
    if line.startswith("add"):
        nodes.append(cluster.add_node(num_cpus=1, num_gpus=int(line.split()[1]), **SMALL))
    else:
        cluster.remove_node(nodes.pop(), allow_graceful=False)
