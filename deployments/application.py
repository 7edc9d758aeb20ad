"""The Serve application: a gateway in front of one deployment of replicas for each model."""

from ray import serve

from deployments.config import ModelConfig, ServerConfig
from deployments.gateway.routes import Gateway
from deployments.replica.deployment import Replica

# Serve must never hold a request back. Requests wait in the engine, where their wait is measured and the
# scheduler sees them, and a call for metrics does not wait at all.
_NO_LIMIT = 1_000_000


def application(config: ServerConfig) -> serve.Application:
    models = {model.name: _replicas(model, number) for number, model in enumerate(config.models)}
    gateway = serve.deployment(
        serve.ingress()(Gateway),
        name="gateway",
        # uvloop accepts one connection per turn, so a gateway busy with streams would keep new requests waiting.
        ray_actor_options={"num_cpus": 0, "runtime_env": {"env_vars": {"RAY_USE_UVLOOP": "0"}}},
        max_ongoing_requests=_NO_LIMIT,
        logging_config={"enable_access_log": False},
    )
    return gateway.bind(config, models)


def _replicas(model: ModelConfig, number: int) -> serve.Application:
    deployment = serve.deployment(
        Replica,
        name=f"model-{number}",
        num_replicas=model.replicas or 1,
        ray_actor_options={"num_cpus": 0, "num_gpus": int(model.engine.device == "cuda")},
        max_ongoing_requests=_NO_LIMIT,
        max_constructor_retry_count=3,
        health_check_period_s=1,
        graceful_shutdown_wait_loop_s=0.2,
        logging_config={"enable_access_log": False},
    )
    return deployment.bind(model)
