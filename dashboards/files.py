"""The committed files that are made from others."""

import json
import textwrap
from pathlib import Path

from grafana_foundation_sdk.cog.encoder import JSONEncoder

from dashboards import cluster, gpu_time, serving

HERE = Path(__file__).parent
_RESOURCE = """\
# Made by `python -m dashboards` from dashboards/prometheus/rules.yaml. Edit that file.
apiVersion: monitoring.coreos.com/v1
kind: PrometheusRule
metadata:
  name: degas
spec:
"""


def generated() -> dict[Path, str]:
    files = {}
    for source in (gpu_time, serving, cluster):
        built = source.board().build()
        files[HERE / "grafana" / f"{built.uid}.json"] = json.dumps(built, cls=JSONEncoder, indent=2) + "\n"
    rules = (HERE / "prometheus" / "rules.yaml").read_text()
    files[HERE.parent / "k8s" / "monitoring" / "rules.yaml"] = _RESOURCE + textwrap.indent(rules, "  ")
    return files
