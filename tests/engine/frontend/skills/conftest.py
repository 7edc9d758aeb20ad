import pytest

from tests.engine.models.moondreams import save_moondream


@pytest.fixture(scope="package")
def moondream_folder(tmp_path_factory):
    """It often says what reasoning must not: the end, a size. And it often grounds."""
    return save_moondream(tmp_path_factory.mktemp("moondream"), favour={0: 4, 3: 3, 5: 6.5, 6: 6, 7: 4, 9: 4})
