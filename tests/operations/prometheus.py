"""A real Prometheus with the committed configuration and rules, and the committed dashboards' queries."""

import contextlib
import http.client
import json
from urllib.parse import urlencode

import yaml

from deployments.cluster.local.ports import free_ports
from tests.cluster.cluster import until
from tests.operations.programs import ROOT, running

FOLDER = ROOT / "dashboards" / "prometheus"
BOARDS = [json.loads(path.read_text()) for path in sorted((ROOT / "dashboards" / "grafana").glob("*.json"))]
PANELS = {panel["title"]: panel for board in BOARDS for panel in board["panels"] if panel["type"] != "row"}
RULES = [rule for group in yaml.safe_load((FOLDER / "rules.yaml").read_text())["groups"] for rule in group["rules"]]
ALERTS = [rule for rule in RULES if "alert" in rule]


class Prometheus:
    def __init__(self, port):
        self._port = port

    def ask(self, route, **query):
        with contextlib.closing(http.client.HTTPConnection("127.0.0.1", self._port, timeout=60)) as connection:
            connection.request("GET", f"/api/v1/{route}?{urlencode(query)}")
            answer = json.load(connection.getresponse())
        assert answer["status"] == "success", answer
        return answer["data"]

    def values(self, query, **when):
        """[(labels, value)]"""
        return [(each["metric"], float(each["value"][1])) for each in self.ask("query", query=query, **when)["result"]]

    def scraped_after(self, moment, replicas):
        """Waits for a scrape that began after `moment` and that all replicas answered. Returns its time."""
        query = f"timestamp(degas_replicas) > {moment} and on () count(degas_steps_total) == {replicas}"
        return until(lambda: self.values(query))[0][1]


@contextlib.contextmanager
def scraping(address, folder):
    config = yaml.safe_load((FOLDER / "prometheus.yaml").read_text())
    # A scrape may take no longer than the interval, and a busy machine must still get some through.
    config["global"] |= {"scrape_interval": "2s", "evaluation_interval": "2s"}
    config["rule_files"] = [str(FOLDER / name) for name in config["rule_files"]]
    (job,) = config["scrape_configs"]
    job["static_configs"] = [{"targets": [address]}]
    (folder / "prometheus.yaml").write_text(yaml.safe_dump(config))
    (port,) = free_ports(1)
    flags = {"config.file": "prometheus.yaml", "storage.tsdb.path": "data", "web.listen-address": f"127.0.0.1:{port}"}
    with running("prometheus", folder, flags) as check:
        prometheus = Prometheus(port)

        def answers():
            check()
            with contextlib.suppress(OSError, ValueError):
                return prometheus.values("1 + vector(0)")

        until(answers)
        yield prometheus
