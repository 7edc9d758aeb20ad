"""The first process of the tests' Ray cluster: a head that can run no model, and two nodes with declared GPUs.

It ends the whole cluster when its standard input closes.
"""

import os
import signal
import sys
import threading
from pathlib import Path

from deployments.local import environment, session

GPUS = (3, 4)


def main(port):
    threading.Thread(target=follow_the_tests).start()
    environment.hide_from_cloud(Path.cwd())

    import ray
    from ray import serve
    from ray.cluster_utils import Cluster

    cluster = Cluster(initialize_head=True, head_node_args={"num_cpus": 0, "include_dashboard": False})
    for gpus in GPUS:
        cluster.add_node(wait=False, num_cpus=2, num_gpus=gpus)
    cluster.wait_for_nodes(timeout=300)
    hook = {"worker_process_setup_hook": "deployments.local.patches.apply"}  # keeps every port on loopback
    ray.init(address=cluster.address, runtime_env=hook, log_to_driver=False)
    # The nodes share a machine, so only one can have the port.
    serve.start(proxy_location="HeadOnly", http_options={"host": "127.0.0.1", "port": port})
    print(f"the cluster is at {cluster.address}", flush=True)
    threading.Event().wait()


def follow_the_tests():
    while os.read(sys.stdin.fileno(), 1024):
        pass
    session.end(os.getpid())
    os.killpg(0, signal.SIGKILL)


if __name__ == "__main__":
    try:
        main(int(sys.argv[1]))
    except Exception:
        sys.excepthook(*sys.exc_info())
        os._exit(1)
