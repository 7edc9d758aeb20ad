import numpy as np
import pytest

from engine.config import EngineConfig
from engine.errors import DegasError


def test_scalars_of_numpy_become_pythons_own():
    given = {"max_num_seqs": 8, "pipeline_depth": 1, "enforce_eager": True, "device": "cpu"}
    config = EngineConfig("model", **{name: np.array([value])[0] for name, value in given.items()})
    assert repr(config) == repr(EngineConfig("model", **given))


@pytest.mark.parametrize("value", [np.float32(2.5), np.bool_(True), np.int64(0), np.array([1, 2])], ids=repr)
def test_value_of_numpy_that_is_no_count_is_refused(value):
    with pytest.raises(DegasError, match=r"max_num_seqs is .* but must be a whole number"):
        EngineConfig("model", max_num_seqs=value)


@pytest.mark.parametrize("revision", ["", "v 1", "../main", "/main", 7])
def test_revision_that_can_name_nothing_is_refused(revision):
    with pytest.raises(DegasError, match="must be the name of a branch"):
        EngineConfig("model", revision=revision)
