import pytest

from tests.operations.programs import ROOT, output
from tests.operations.prometheus import FOLDER

pytestmark = pytest.mark.operations


def test_promtool_passes_the_configuration_and_its_rules():
    assert "rules found" in output("promtool", "check", "config", FOLDER / "prometheus.yaml")


def test_each_alert_fires_when_it_should_and_keeps_quiet_otherwise():
    assert "SUCCESS" in output("promtool", "test", "rules", FOLDER / "rules_test.yaml")


def test_actionlint_passes_the_workflow():
    assert output("actionlint", ROOT / ".github" / "workflows" / "ci.yml") == ""
