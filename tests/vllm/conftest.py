import pytest


@pytest.fixture(scope="session", autouse=True)
def _own_secret(tmp_path_factory):
    """The servers meet with no setting, by a secret that is not the developer's."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("XDG_CONFIG_HOME", str(tmp_path_factory.mktemp("config")))
        yield
