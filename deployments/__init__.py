"""Degas on Ray Serve: the gateway, the replicas and the command line."""

from typing import Any


def build(arguments: dict) -> Any:
    """The application builder for `serve run`, `serve deploy` and KubeRay. It takes the keys of the YAML file."""
    from deployments.cluster import builder

    return builder.build(arguments)
