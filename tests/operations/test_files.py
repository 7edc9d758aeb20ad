"""What can be told from the committed files, with no other program."""

import re
from itertools import combinations

import pytest
import yaml

from dashboards.files import generated
from tests.deployments.test_docs import documented_metrics
from tests.operations.programs import ROOT
from tests.operations.prometheus import ALERTS, BOARDS, FOLDER, PANELS, RULES


def test_committed_dashboards_and_rules_are_what_the_code_generates():
    files = generated()
    assert [path for path, text in files.items() if path.read_text() != text] == [], "run `python -m dashboards`"
    assert set((ROOT / "dashboards" / "grafana").iterdir()) < set(files)


@pytest.mark.parametrize("board", BOARDS, ids=lambda board: board["uid"])
def test_every_panel_has_a_unit_an_explanation_and_a_place_and_follows_the_variables(board):
    assert [each["name"] for each in board["templating"]["list"]] == ["datasource", "model", "replica"]
    for panel in (each for each in board["panels"] if each["type"] != "row"):
        assert PANELS[panel["title"]] is panel, "two panels have this title"
        assert panel["fieldConfig"]["defaults"]["unit"] and re.fullmatch(r".{20,120}", panel["description"])
        assert {each["datasource"]["uid"] for each in (panel, *panel["targets"])} == {"${datasource}"}
        for target in panel["targets"]:
            assert len(re.findall("degas_", target["expr"])) == target["expr"].count('{model=~"$model"')

    def cells(panel):
        x, y, width, height = map(panel["gridPos"].get, "xywh")
        assert x + width <= 24
        return {(column, line) for column in range(x, x + width) for line in range(y, y + height)}

    assert not any(one & other for one, other in combinations(map(cells, board["panels"]), 2))


def test_queries_and_rules_name_only_documented_metrics():
    queries = [each["expr"] for each in (*RULES, *(each for panel in PANELS.values() for each in panel["targets"]))]
    named = {name.removesuffix("_bucket") for query in queries for name in re.findall(r"(?<!:)\bdegas_\w+", query)}
    assert len(named) > 20 and named <= documented_metrics()


def test_every_alert_has_a_runbook_entry_and_a_case_that_fires_it():
    names = [each["alert"] for each in ALERTS]
    assert re.findall(r"^## (\w+)$", (ROOT / "docs" / "runbook.md").read_text(), re.MULTILINE) == names
    assert [each["annotations"]["runbook"] for each in ALERTS] == [f"docs/runbook.md#{name.lower()}" for name in names]
    assert set(re.findall(r'alertname="(\w+)"', (FOLDER / "rules_test.yaml").read_text())) == set(names)


def test_compose_file_mounts_what_each_service_is_told_to_read():
    services = yaml.safe_load((ROOT / "compose.yaml").read_text())["services"]

    def mounted(service, path):
        pairs = [each.split(":")[:2] for each in services[service]["volumes"]]
        (found,) = [ROOT / (source + path.removeprefix(target)) for source, target in pairs if path.startswith(target)]
        assert found.exists()
        return found

    def read(service, path):
        return yaml.safe_load(mounted(service, path).read_text())

    def address(service):
        (published,) = services[service]["ports"]
        assert published.startswith("127.0.0.1:")
        return f"{service}:{published.rpartition(':')[2]}"

    scraper = read("prometheus", services["prometheus"]["command"][0].removeprefix("--config.file="))
    assert scraper["scrape_configs"][0]["static_configs"] == [{"targets": [address("degas")]}]
    (source,) = read("grafana", "/etc/grafana/provisioning/datasources/degas.yaml")["datasources"]
    assert source["url"] == f"http://{address('prometheus')}"
    assert source["jsonData"]["timeInterval"] == scraper["global"]["scrape_interval"]
    (provider,) = read("grafana", "/etc/grafana/provisioning/dashboards/degas.yaml")["providers"]
    home = mounted("grafana", services["grafana"]["environment"]["GF_DASHBOARDS_DEFAULT_HOME_DASHBOARD_PATH"])
    assert home.parent == mounted("grafana", provider["options"]["path"])


def test_every_image_ends_as_a_user_that_is_not_root():
    stages = dict(
        re.findall(r"^FROM system AS (\w+)\n(.*?)(?=^FROM|\Z)", (ROOT / "k8s/Dockerfile").read_text(), re.M | re.S)
    )
    assert {name: re.findall(r"^USER (.*)", text, re.M) for name, text in stages.items()} == {
        "cpu": ["1000:1000"],
        "gpu": ["1000:1000"],
    }
