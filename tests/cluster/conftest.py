import pytest

from engine.checkpoint.hub import locate
from tests.cluster.cluster import PATIENCE, Cluster
from tests.deployments.server import MODEL


@pytest.fixture(scope="package")
def settings():
    folder = str(locate(MODEL, weights=True))
    simulated = {"model": folder, "device": "simulated", "max_model_len": 2048}
    real = {"model": folder, "device": "cpu", "dtype": "float32", "max_model_len": 128, "kv_cache_tokens": 2048}
    steady = {"replicas": 2, "max_num_seqs": 32, "kv_cache_tokens": 32768, "max_queued_requests": 64}
    elastic = {"min_replicas": 0, "max_replicas": 3, "scale_down_delay": 3, "max_num_seqs": 16, "kv_cache_tokens": 4096}
    patient = {"replica_timeout": PATIENCE}
    return {
        "gateways": 2,
        "shutdown_grace": 400,
        "models": [
            simulated | patient | steady | {"served_model_name": "steady"},
            simulated | patient | elastic | {"served_model_name": "elastic"},
            real | patient | {"served_model_name": "real", "replicas": 2, "max_num_seqs": 32},
        ],
    }


@pytest.fixture(scope="package")
def cluster(settings, tmp_path_factory):
    with Cluster(tmp_path_factory.mktemp("cluster")) as cluster:
        run = cluster.deploy(settings)
        assert run.stdout == f"Serving steady, elastic, real at http://{cluster.address}/v1\n", run.stderr
        yield cluster
