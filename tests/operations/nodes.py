"""In KubeRay's place: starts a Ray node for each pod, and deploys the Serve config whenever its file changes.

It ends the whole cluster when its standard input closes.
"""

import contextlib
import json
import os
import sys
import time
from pathlib import Path

from deployments.cluster.local import session


def main(port, folder):
    session.end_with_input()

    import ray
    from ray import serve
    from ray.cluster_utils import Cluster
    from ray.serve.context import _get_global_client
    from ray.serve.schema import ServeDeploySchema

    cluster = Cluster()
    for name, options in json.loads((folder / "pods.json").read_text()).items():
        os.environ["RAY_CLOUD_INSTANCE_ID"] = name  # as KubeRay does. It tells the builder that the cluster grows.
        cluster.add_node(wait=False, include_dashboard=False, **options)
    cluster.wait_for_nodes(timeout=300)
    hook = {"worker_process_setup_hook": "deployments.ray_compat.patches.apply"}  # keeps every port on loopback
    ray.init(address=cluster.address, runtime_env=hook, log_to_driver=False)
    # The nodes share a machine, so only one can have the port. Serve keeps these options over the config's.
    with contextlib.suppress(TimeoutError):  # it waits for only a minute, and the proxy goes on starting
        serve.start(proxy_location="HeadOnly", http_options={"host": "127.0.0.1", "port": port})
    print(f"the cluster is at {cluster.address}", flush=True)

    file = folder / "serve.json"
    while True:
        if file.exists():
            # What Ray's dashboard does with the operator's request.
            _get_global_client().deploy_apps(ServeDeploySchema.model_validate_json(file.read_text()))
            file.unlink()
            while (application := serve.status().applications["degas"]).status in ("NOT_STARTED", "DEPLOYING"):
                time.sleep(1)
            print(f"deployed: {application.status.value} {application.message}", flush=True)
        time.sleep(0.3)


if __name__ == "__main__":
    try:
        main(int(sys.argv[1]), Path(os.environ["DEGAS_TEST_FOLDER"]))
    except Exception:
        sys.excepthook(*sys.exc_info())
        os._exit(1)
