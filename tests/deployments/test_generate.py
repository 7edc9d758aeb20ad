import pytest
from click.testing import CliRunner

from deployments.cli import main


@pytest.mark.parametrize(("prompt", "piped"), [("-", "café".encode("latin-1")), ("caf\udce9", None)])
def test_prompt_in_another_encoding_is_refused_before_the_model_is_sought(tmp_path, prompt, piped):
    result = CliRunner().invoke(main, ["generate", str(tmp_path / "model"), prompt], piped)
    assert result.exit_code == 1 and "the prompt is not utf-8 text" in result.output
