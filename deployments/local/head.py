"""The process that starts Ray and deploys the application. It leads the session that holds the whole cluster.

Its standard input brings the settings and then stays open: its end means that the supervisor was killed.
"""

import logging
import os
import pickle
import shutil
import signal
import sys
import threading
import time
import traceback
from pathlib import Path

import psutil

from deployments import notices
from deployments.config import ServerConfig
from deployments.local import environment, session


def main() -> None:
    config = pickle.load(sys.stdin.buffer)
    folder = Path.cwd()
    threading.Thread(target=_follow_supervisor, args=(folder,), daemon=True).start()
    try:
        _deploy(config, folder)
        _watch_ray()
    except Exception as error:
        traceback.print_exc()
        cause = str(error).strip().rpartition("\n")[2] or type(error).__name__
        notices.tell("crash", f"Ray failed: {cause}")
    threading.Event().wait()  # the supervisor ends this process along with the others


def _follow_supervisor(folder: Path) -> None:
    while os.read(sys.stdin.fileno(), 1024):
        pass
    session.end(os.getpid())
    shutil.rmtree(folder, ignore_errors=True)
    os.killpg(0, signal.SIGKILL)  # this process, and whatever its main thread has started since


def _deploy(config: ServerConfig, folder: Path) -> None:
    import ray
    from ray import serve

    from deployments.application import application

    home = environment.hide_from_cloud(folder)
    ray.init(
        address="local",
        num_cpus=1,  # Degas asks Ray for none, and Ray keeps an idle worker for each
        num_gpus=sum(model.replicas or 1 for model in config.models if model.engine.device == "cuda"),
        object_store_memory=256 * 2**20,  # requests and replies do not pass through it
        include_dashboard=False,
        log_to_driver=False,
        logging_level=logging.WARNING,
        runtime_env={"env_vars": home, "worker_process_setup_hook": "deployments.local.patches.apply"},
    )
    notices.tell("binding")
    # HAProxy alone takes the server's address. All that stands behind it stays on loopback.
    host = "127.0.0.1" if os.environ["RAY_SERVE_ENABLE_HA_PROXY"] == "1" else config.host
    serve.start(http_options={"host": host, "port": config.port}, logging_config={"enable_access_log": False})
    serve.run(application(config))
    notices.tell("ready")


def _watch_ray() -> None:
    vital = {child: child.name() for child in psutil.Process().children() if child.name() in ("raylet", "gcs_server")}
    while True:
        time.sleep(1)
        for process, name in vital.items():
            if not process.is_running() or process.status() == psutil.STATUS_ZOMBIE:
                raise RuntimeError(f"its {name} process ended")


if __name__ == "__main__":
    main()
