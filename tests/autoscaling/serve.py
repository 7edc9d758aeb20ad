"""Serve's own autoscaling code, called as its controller calls it."""

from types import SimpleNamespace
from unittest.mock import patch

from ray.serve._private.autoscaling_state import _resolve_policy_callable
from ray.serve.autoscaling_policy import _apply_autoscaling_config
from ray.serve.config import AutoscalingContext


class Controller:
    def __init__(self, config, replicas):
        self.config, self.replicas, self._state = config, replicas, {}
        self._policy = _apply_autoscaling_config(_resolve_policy_callable(config.policy))

    def tick(self, now, loads, requests=0):
        """`loads` has a Load, or None, for each running replica."""
        config, series = self.config, {}
        for replica, load in enumerate(loads):
            for name, value in load.autoscaling_stats().items() if load else ():
                series.setdefault(name, {})[replica] = [SimpleNamespace(timestamp=now, value=value)]
        context = AutoscalingContext(
            deployment_id=None,
            deployment_name="model-0",
            app_name="app",
            current_num_replicas=len(loads),
            target_num_replicas=self.replicas,
            running_replicas=list(range(len(loads))),
            total_num_requests=requests,
            total_queued_requests=0 if loads else requests,
            aggregated_metrics=None,
            raw_metrics=series,
            capacity_adjusted_min_replicas=config.min_replicas,
            capacity_adjusted_max_replicas=config.max_replicas,
            policy_state=dict(self._state),
            last_scale_up_time=None,
            last_scale_down_time=None,
            current_time=now,
            config=config,
        )
        with patch("ray.serve.autoscaling_policy.time", SimpleNamespace(time=lambda: now)):
            wanted, self._state = self._policy(context)
        self.replicas = min(max(wanted, config.min_replicas), config.max_replicas)
        return self.replicas
