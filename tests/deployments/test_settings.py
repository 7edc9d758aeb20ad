"""The YAML file and a builder's arguments: what they mean, and how a mistake in them is named."""

import re
from pathlib import Path

import pytest

from deployments import document, settings
from deployments.config import ModelConfig, ServerConfig
from deployments.variables import CLUSTER_VARIABLES
from engine.config import EngineConfig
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
        FILE.encode("utf-16-be"),
        FILE.encode("utf-32"),
        FILE.replace("\n", "\r"),
        FILE.replace("\n", "  \n\n   \n").rstrip(),
        f"---\n{FILE}---\n",
        FILE.replace("4096", "04096").replace("8080", "8_080"),
        FILE.replace("ttft: 2", "ttft: 2e0").replace("false", "no"),
    ],
)
def test_file_means_the_same_however_it_was_saved(read, data):
    assert read(data) == MEANT


@pytest.mark.parametrize(
    ("old", "new", "complaint"),
    [
        ("port:", "prot:", "unknown key 'prot'; did you mean port?"),
        ("max_model_len", "max-model-len", "models[0]: unknown key 'max-model-len'; did you mean max_model_len?"),
        ("port: 8080", "replicas: 2", "the key replicas belongs in an entry of models"),
        ("min_replicas: 0", "port: 1", "models[1]: the key port belongs at the top"),
        ("8080", "'8080'", "port is the text '8080' but must be a whole number"),
        ("4096", "true", "max_model_len is True but must be a whole number"),
        ("4096", "4,096", "max_model_len is the text '4,096'"),
        ("4096", "0", "max_model_len is 0 but must be a whole number above 0"),
        ("false", "0", "enable_prefix_caching is 0 but must be true or false"),
        ("min_replicas: 0", "pipeline_depth: true", "pipeline_depth is True but must be one of 1, 2"),
        ("größer", "3.10", "served_model_name is 3.1 but must be text; put it in quotes"),
        ("ttft: 2", "ttft: 2s", "target_ttft is the text '2s' but must be a number"),
        ("ttft: 2", "ttft: -1", "target_ttft is -1.0 but must be a number of seconds above 0"),
        ("[images.example.com]", "images.example.com", "allowed_media_domains is the text"),
        ("port: 8080", "api_key:", "api_key is empty"),
        ("target_ttft: 2", "min_replicas: 1", "the key 'min_replicas' is given twice, on lines 11 and 12"),
        ("target_ttft: 2", "replicas: 2", "replicas fixes the number of replicas but min_replicas asks"),
        ("min_replicas: 0", "min_replicas: 3\n    max_replicas: 2", "min_replicas (3) is above max_replicas (2)"),
        ("größer", "owner/small", "two models are named 'owner/small'"),
        ("    model: owner/small\n", "", "models[0]: the key model is missing"),
        ("    max_model_len", "\tmax_model_len", "line 6 is not valid YAML: indent with spaces"),
        ("port: ", "port:\xa0", "line 1 has a no-break space"),
        ("8080", "!!python/name:os.getcwd", "line 1 is not valid YAML"),
        ("target_ttft: 2", "<<: {replicas: 1}", "the key '<<' is given twice, on lines 8 and 12"),
        ("port:", "PORT:", "unknown key 'PORT'; did you mean port?"),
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


@pytest.mark.parametrize("key", ["*s3cret", "!s3cret", "[s3cret]", "s3cret: x", "s3cret x", "31337"])
def test_no_complaint_repeats_the_api_key(read, key):
    with pytest.raises(DegasError) as refusal:
        read(f"api_key: {key}\n{FILE}")
    assert not re.search("s3cret|31337", str(refusal.value))


def test_api_key_comes_from_the_flag_then_the_file_then_the_environment_and_is_in_no_repr(read, monkeypatch):
    monkeypatch.setenv("DEGAS_API_KEY", "third")
    keyed = f"api_key: second\n{FILE}"
    configs = [read(keyed, api_key="first"), read(keyed), read(FILE)]
    assert [each.api_key for each in configs] == ["first", "second", "third"]
    assert not any(each.api_key in repr(each) for each in configs)


def test_a_blank_key_in_the_environment_is_refused_rather_than_taken_for_none(read, monkeypatch):
    monkeypatch.setenv("DEGAS_API_KEY", "")
    with pytest.raises(DegasError, match="api_key"):
        read(FILE)


def test_model_folder_is_found_beside_the_file_and_keeps_its_name(read, tmp_path):
    (tmp_path / "weights").mkdir()
    (model,) = read("models: [{model: weights}]").models
    assert (model.name, model.engine.model) == ("weights", str(tmp_path / "weights"))


def test_builder_takes_the_files_keys_as_values_as_text_or_as_a_path(read, tmp_path):
    from deployments.builder import _config

    assert _config(document.load(FILE)) == read(FILE) == _config({"config": str(tmp_path / "degas.yaml")})
    assert _config({"gateways": "2", "models": "[{model: a/b}]"}) == read("gateways: 2\nmodels: [{model: a/b}]")
    with pytest.raises(DegasError, match="only argument"):
        _config({"config": "degas.yaml", "gateways": 2})


def test_deploying_page_has_examples_that_are_valid_and_lists_the_clusters_variables():
    file, serve_config = map(document.load, re.findall(r"```yaml\n(.*?)```", PAGE, re.DOTALL))
    assert len(settings.parse(file).models) == 2 and settings.parse(serve_config["applications"][0]["args"]).models
    assert dict(re.findall(r"^\| `(RAY_\w+)` \| (\w+) \|", PAGE, re.MULTILINE)) == CLUSTER_VARIABLES
