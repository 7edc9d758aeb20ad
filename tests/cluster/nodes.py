"""The first process of the tests' Ray cluster: a head that can run no model, and two nodes with declared GPUs.

They are the lean nodes of `degas serve`, which start far sooner. tests/operations has a cluster of Ray's own.
It ends the whole cluster when its standard input closes.
"""

import os
import sys
import threading

import ray
from ray import serve

from deployments.cluster.local import session
from deployments.ray_compat import node

GPUS = (3, 4)


def main(port):
    node.prepare("deployments.cluster.application")
    session.end_with_input()
    head = node.start(0, 0)
    for gpus in GPUS:
        node.start(2, gpus, head)
    ray.init(address=head, log_to_driver=False)
    # The nodes share a machine, so only one can have the port.
    serve.start(proxy_location="HeadOnly", http_options={"host": "127.0.0.1", "port": port})
    print(f"the cluster is at {head}", flush=True)
    threading.Event().wait()


if __name__ == "__main__":
    try:
        main(int(sys.argv[1]))
    except Exception:
        sys.excepthook(*sys.exc_info())
        os._exit(1)
