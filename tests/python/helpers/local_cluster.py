"""A Ray cluster of two nodes on loopback. As a program, it prints its address, and lasts until its input ends."""

import sys

# With these, Ray takes 127.0.0.1 as its address, and reports nothing.
ENVIRONMENT = {
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_USAGE_STATS_REPORT_URL": "http://127.0.0.1:9/",
    "RAY_enable_metrics_collection": "0",
    "RAY_enable_ray_event": "0",
}


def main():
    from ray._private.node import Node
    from ray.cluster_utils import Cluster

    # Even with no dashboard and no usage statistics, that server asks the clouds' metadata services where it runs.
    assert hasattr(Node, "start_api_server")
    Node.start_api_server = lambda *_, **__: None
    node = {"num_cpus": 1, "num_gpus": 0, "node_ip_address": "127.0.0.1", "object_store_memory": 300 << 20}
    head = {"include_dashboard": False, "no_monitor": True}
    cluster = Cluster(initialize_head=True, head_node_args=node | head)
    try:
        cluster.add_node(**node)
        print(cluster.address, flush=True)
        sys.stdin.read()
    finally:
        cluster.shutdown()


if __name__ == "__main__":
    main()
