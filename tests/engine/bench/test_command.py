import json

import pytest
from click.testing import CliRunner
from PIL import Image

from engine.bench.command import bubble

SHORT = ["--device", "simulated", "--gpu-profile", "b200", "--steps", "24", "--reply-tokens", "6"]


def test_it_writes_the_table_the_figures_the_picture_and_the_trace(tmp_path):
    files = {name: tmp_path / file for name, file in [("json", "f.json"), ("picture", "p.png"), ("trace", "t.json")]}
    flags = [part for name, path in files.items() for part in (f"--{name}", str(path))]
    result = CliRunner().invoke(bubble, ["llama-8b", "--streams", "1,8", *SHORT, *flags], catch_exceptions=False)
    assert "simulated B200" in result.stdout and "zombie" in result.stdout

    found = json.loads(files["json"].read_text())
    assert found["simulated"] and [line["streams"] for line in found["table"]] == [1, 8]
    assert found["table"][1]["zombie_tax"] == pytest.approx(1 / 7, abs=0.04)
    assert Image.open(files["picture"]).format == "PNG"

    events = json.loads(files["trace"].read_text())["traceEvents"]
    threads = {event["tid"]: [] for event in events if event["name"] == "thread_name"}
    for event in events:
        if event["ph"] == "X":
            assert not threads[event["tid"]] or threads[event["tid"]][-1] <= event["ts"], "spans overlap"
            threads[event["tid"]].append(event["ts"] + event["dur"])
    assert len(threads) == 4 and all(threads.values())
    assert {"forward", "sample", "bubble", "commit"} <= {event["name"] for event in events}


def test_drafts_are_shown_and_the_zombie_tax_still_counts_rows(tmp_path):
    flags = ["llama-8b", "--streams", "4", *SHORT, "--steps", "120", "--reply-tokens", "24"]
    flags += ["--speculative-config", '{"method": "ngram"}', "--json", str(tmp_path / "f.json")]
    result = CliRunner().invoke(bubble, [*flags, "--trace", str(tmp_path / "t.json")], catch_exceptions=False)
    assert "accepted" in result.stdout and "assumed rate" in result.stdout
    (line,) = json.loads((tmp_path / "f.json").read_text())["table"]
    assert line["drafted_tokens"] > line["accepted_tokens"] > 0 and line["tokens_per_row"] > 1
    assert line["zombie_tax"] == pytest.approx(1 / (1 + 24 / line["tokens_per_row"]), abs=0.03)  # one for each reply
    assert "forward with drafts" in (tmp_path / "t.json").read_text()


def test_the_json_workload_runs_real_grammars_and_needs_a_tokenizer():
    flags = ["--workload", "json", "--streams", "4", *SHORT]
    assert CliRunner().invoke(bubble, flags, catch_exceptions=False).exit_code == 0
    result = CliRunner().invoke(bubble, ["llama-8b", *flags])
    assert result.exit_code == 1 and "tokenizer" in result.stderr


@pytest.mark.parametrize("flags", [["--streams", "1,x"], ["--picture", "p.gif"], ["--json", "no/such/f.json"]])
def test_a_bad_flag_is_refused_before_the_run(flags):
    result = CliRunner().invoke(bubble, flags)
    assert result.exit_code == 2 and flags[0] in result.stderr


@pytest.mark.parametrize("workload", ["detect", "short"])
def test_the_image_workloads_charge_the_encoder_and_report_request_latency(workload, tmp_path):
    flags = ["--workload", workload, "--streams", "1", *SHORT, "--json", str(tmp_path / "f.json")]
    assert "Median request" in CliRunner().invoke(bubble, flags, catch_exceptions=False).stdout
    (line,) = json.loads((tmp_path / "f.json").read_text())["table"]
    assert line["request_ms"] > 9 * 1.27 + 729 * 0.005  # simulated time cannot pass faster than it is charged
    assert "needs a vision model" in CliRunner().invoke(bubble, ["llama-1b", *flags]).stderr
