"""The YAML file and a builder's arguments: what they mean, and how a mistake in them is named."""

import os
import re
from pathlib import Path

import pytest
from click.testing import CliRunner

from deployments.cli import main
from deployments.config import document, settings
from deployments.config.classes import ModelConfig, ServerConfig, first_key
from deployments.variables import CLUSTER_VARIABLES
from engine.config import EngineConfig
from engine.config.speculative import SpeculativeConfig
from engine.errors import DegasError

FILE = """\
port: 8080
allowed_media_domains: [images.example.com]
models:
  - &first
    model: owner/small
    max_model_len: 4096
    enable_prefix_caching: false
  - <<: *first
    model: owner/large
    served_model_name: größer
    min_replicas: 0
    target_ttft: 2
"""
ENGINE = {"max_model_len": 4096, "enable_prefix_caching": False}
MEANT = ServerConfig(
    (
        ModelConfig(EngineConfig("owner/small", **ENGINE), "owner/small"),
        ModelConfig(EngineConfig("owner/large", **ENGINE), "größer", min_replicas=0, target_ttft=2.0),
    ),
    port=8080,
    allowed_media_domains=("images.example.com",),
)
PAGE = (Path(__file__).parents[2] / "docs/deploying.md").read_text()


def bomb(form):
    """Sixty lines, each of which names the one before it twice."""
    return "port:\n- &a0 {a: 1}\n" + "".join(f"- &a{n + 1} {form.format(f'*a{n}')}\n" for n in range(60))


@pytest.fixture
def read(tmp_path):
    def read(data, **overrides):
        (tmp_path / "degas.yaml").write_bytes(data if isinstance(data, bytes) else data.encode())
        return settings.read(tmp_path / "degas.yaml", **overrides)

    return read


@pytest.mark.parametrize(
    "data",
    [
        FILE,
        FILE.replace("\n", "\r\n").encode("utf-8-sig"),
        FILE.encode("utf-16"),
        f"\ufeff{FILE}".encode("utf-16-be"),
        FILE.replace("\n", "\r"),
        FILE.replace("\n", "  \n\n   \n").rstrip(),
        f"---\n{FILE}---\n",
        FILE.replace("4096", "04096").replace("8080", "8_080"),
        FILE.replace("ttft: 2", "ttft: 2e0").replace("false", "no"),
        re.sub(r": (\d+|false)$", r': "\1"', FILE, flags=re.MULTILINE),
        FILE.replace("max_model_len", "max-model-len").replace("port:", "PORT:"),
        FILE.replace("[images.example.com]", "images.example.com").replace("größer", "[größer]"),
        FILE.replace("    max_model_len", "    device: AUTO\n    pipeline_depth: '2'\n    max_model_len"),
    ],
)
def test_file_means_the_same_however_it_was_saved(read, data):
    assert read(data) == MEANT


@pytest.mark.parametrize(
    ("old", "new", "complaint"),
    [
        ("port:", "prot:", "unknown key 'prot'; did you mean port?"),
        ("port: 8080", "port: 1\nPort: 2", "the key port is given twice, in two spellings"),
        ("port: 8080", "replicas: 2", "the key replicas belongs in an entry of models"),
        ("min_replicas: 0", "port: 1", "models[1]: the key port belongs at the top"),
        ("8080", "'80 # 80'", "port is the text '80 # 80' but must be a whole number"),
        ("4096", "'4.096'", "max_model_len is the text '4.096' but must be a whole number"),
        ("min_replicas: 0", "device: GPU", "device is the text 'GPU' but must be one of auto, cuda"),
        ("4096", "true", "max_model_len is True but must be a whole number"),
        ("4096", "4,096", "max_model_len is the text '4,096'"),
        ("4096", "0", "max_model_len is 0 but must be a whole number above 0"),
        ("false", "0", "enable_prefix_caching is 0 but must be true or false"),
        ("min_replicas: 0", "pipeline_depth: true", "pipeline_depth is True but must be one of 1, 2"),
        ("größer", "3.10", "served_model_name is 3.1 but must be text; put it in quotes"),
        ("ttft: 2", "ttft: 2s", "target_ttft is the text '2s' but must be a number"),
        ("ttft: 2", "ttft: -1", "target_ttft is -1.0 but must be a number of seconds above 0"),
        ("[images.example.com]", "[[a]]", "allowed_media_domains is a list but must be text, or a list of texts"),
        ("port: 8080", "allowed_origins: app.example", "allowed_origins has 'app.example' but each must be a scheme"),
        ("port: 8080", "allowed_hosts: http://a.example", "allowed_hosts has 'http://a.example' but each"),
        ("port: 8080", "api_key: []", "api_key is empty"),
        ("port: 8080", "api_key: [a, '']", "api_key (or DEGAS_API_KEY) must be visible"),
        ("größer", "[größer, owner/small]", "two models are named 'owner/small'"),
        ("port: 8080", "api_key:", "api_key is empty"),
        ("target_ttft: 2", "min_replicas: 1", "the key 'min_replicas' is given twice, on lines 11 and 12"),
        ("target_ttft: 2", "replicas: 2", "replicas fixes the number of replicas but min_replicas asks"),
        ("min_replicas: 0", "min_replicas: 3\n    max_replicas: 2", "min_replicas (3) is above max_replicas (2)"),
        ("größer", "owner/small", "two models are named 'owner/small'"),
        ("    model: owner/small\n", "", "models[0]: the key model is missing"),
        ("    max_model_len", "\tmax_model_len", "line 6 is not valid YAML: indent with spaces"),
        ("port: ", "port:\xa0", "line 1 has a no-break space"),
        ("8080", "!!python/name:os.getcwd", "line 1 is not valid YAML"),
        ("target_ttft: 2", "speculative_config: {metod: ngram}", "unknown key 'metod'; did you mean method?"),
        ("target_ttft: 2", "speculative_config: {model: a/b\u200b}", "speculative_config's model holds a line"),
        ("target_ttft: 2", "<<: {replicas: 1}", "the key '<<' is given twice, on lines 8 and 12"),
        ("größer", '"\\ud800"', "served_model_name holds a line break, a tab or an invisible character"),
        ("[images.example.com]", "[images.example.com\u200b]", "allowed_media_domains holds"),
        ("8080", "!!float 1" + ":1" * 200, "does not fit its tag"),
        pytest.param(
            FILE, bomb("{{<<: [{{<<: {0}, b: 1}}, {{<<: {0}, c: 1}}]}}"), "port is a list", id="merges of merges"
        ),
        pytest.param(FILE, bomb("[{0}, {0}]"), "port is a list", id="lists of lists"),
        pytest.param(FILE, "#" * 10**6, "has over 65,536 bytes", id="size"),
        (FILE, "", "the settings must be keys and values"),
        (FILE, "models: []", "models is empty"),
        (FILE, f"{FILE}---\n{FILE}", "has 2 documents"),
    ],
)
def test_mistake_is_refused_with_its_key_or_line_named(read, old, new, complaint):
    with pytest.raises(DegasError, match=r"degas\.yaml: .*" + re.escape(complaint)):
        read(FILE.replace(old, new))


@pytest.mark.parametrize(
    "key",
    [
        "*s3cret",
        "!s3cret",
        "[s3cret, 31337]",
        "[a, *s3cret]",
        "\n- a\n- *s3cret",
        "\n- !s3cret",
        "s3cret: x",
        "s3cret x",
        "31337",
    ],
)
def test_no_complaint_repeats_the_api_key(read, key):
    with pytest.raises(DegasError) as refusal:
        read(f"api_key: {key}\n{FILE}")
    assert not re.search("s3cret|31337", str(refusal.value))


def test_api_key_comes_from_the_flag_then_the_file_then_the_environment_and_is_in_no_repr(read, monkeypatch):
    monkeypatch.setenv("DEGAS_API_KEY", "third")
    keyed = f"api_key: second\n{FILE}"
    configs = [read(keyed, api_key="first"), read(keyed), read(FILE)]
    assert [each.keys for each in configs] == [("first",), ("second",), ("third",)]
    assert not any(each.keys[0] in repr(each) for each in configs)


@pytest.mark.parametrize(
    ("encoding", "complaint"), [("cp1252", "line 10 is not UTF-8"), ("utf-32", "line 1 has a control character")]
)
def test_file_in_another_encoding_is_refused_with_the_remedy(read, encoding, complaint):
    with pytest.raises(DegasError, match=f"{complaint}; save the file as plain text in UTF-8"):
        read(FILE.encode(encoding))


def test_several_keys_and_names_come_alike_from_flags_file_builder_and_environment(read, monkeypatch):
    from deployments.cluster.builder import _config
    from deployments.cluster.local import supervisor

    configs = []
    monkeypatch.setattr(supervisor, "serve", lambda config, *_: configs.append(config))
    for command in (
        "serve --api-key k,1 --served-model-name x a/b --api-key k2 --served-model-name y --allowed-origins http://o",
        'serve a/b --api-key k,1 k2 --served-model-name x y --allowed-origins ["http://o"]',
    ):
        assert CliRunner().invoke(main, command.split()).exit_code == 0
    rest = {"allowed_origins": "http://o", "models": "[{model: a/b, served_model_name: [x, y]}]"}
    keyed = rest | {"api_key": "['k,1', k2]"}
    configs += [read("".join(f"{key}: {value}\n" for key, value in keyed.items())), _config(keyed)]
    monkeypatch.setenv("DEGAS_API_KEY", "k,1\nk2\n")
    configs.append(_config(rest))
    found = [(each.keys, each.models[0].names, each.allowed_origins) for each in configs]
    assert found == [(("k,1", "k2"), ("x", "y"), ("http://o",))] * 5
    assert first_key(os.environ["DEGAS_API_KEY"]) == "k,1"


def test_a_blank_key_in_the_environment_is_refused_rather_than_taken_for_none(read, monkeypatch):
    monkeypatch.setenv("DEGAS_API_KEY", "")
    with pytest.raises(DegasError, match="api_key"):
        read(FILE)


def test_name_may_hold_a_joined_emoji(read):
    assert read(FILE.replace("größer", "👩\u200d🔧")).models[1].name == "👩\u200d🔧"


@pytest.mark.parametrize("revision", ["2025-06-21", "1.10", "0123456", "12e4567"])
def test_revision_is_taken_as_typed(read, revision):
    assert read(f"models: [{{model: a/b, revision: {revision}}}]").models[0].engine.revision == revision


def test_model_folder_is_found_beside_the_file_and_keeps_its_name(read, tmp_path):
    (tmp_path / "weights").mkdir()
    (model,) = read("models: [{model: weights}]").models
    assert (model.name, model.engine.model) == ("weights", str(tmp_path / "weights"))


def test_drafter_comes_alike_from_flag_file_and_builder_and_its_folder_is_found(read, tmp_path, monkeypatch):
    from deployments.cluster.builder import _config
    from deployments.cluster.local import supervisor

    (tmp_path / "small").mkdir()
    text, entry = '{"model": "small",\n"num_speculative_tokens": 4}', "models:\n- model: a/b\n  speculative_config:"
    configs = [
        read(f"{entry}\n    model: small\n    num-speculative-tokens: '4'"),
        read(f"{entry} |\n    " + text.replace("\n", "\n    ")),
    ]
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(supervisor, "serve", lambda config, *_: configs.append(config))
    assert CliRunner().invoke(main, ["serve", "a/b", "--speculative-config", text]).exit_code == 0
    configs.append(_config({"models": [{"model": "a/b", "speculative_config": text}]}))
    meant = SpeculativeConfig("draft_model", str(tmp_path / "small"), 4)
    assert [each.models[0].engine.speculative_config for each in configs] == [meant] * 4


def test_builder_takes_the_files_keys_as_values_as_text_or_as_a_path(read, tmp_path):
    from deployments.cluster.builder import _config

    assert _config(document.load(FILE)) == read(FILE) == _config({"config": str(tmp_path / "degas.yaml")})
    assert _config({"gateways": "2", "models": "[{model: a/b}]"}) == read("gateways: 2\nmodels: [{model: a/b}]")
    with pytest.raises(DegasError, match="only argument"):
        _config({"config": "degas.yaml", "gateways": 2})


def test_deploying_page_has_examples_that_are_valid_and_lists_the_clusters_variables():
    file, serve_config = map(document.load, re.findall(r"```yaml\n(.*?)```", PAGE, re.DOTALL))
    assert len(settings.parse(file).models) == 2 and settings.parse(serve_config["applications"][0]["args"]).models
    assert dict(re.findall(r"^\| `(RAY_\w+)` \| ([\w.]+) \|", PAGE, re.MULTILINE)) == CLUSTER_VARIABLES
