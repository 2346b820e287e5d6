import pytest


@pytest.fixture(autouse=True)
def private_folders(tmp_path_factory, monkeypatch):
    """No test reads or writes the user's cache or Minari datasets."""
    home = tmp_path_factory.mktemp("home")
    monkeypatch.setenv("JRL_CACHE", str(home / "cache"))
    monkeypatch.setenv("MINARI_DATASETS_PATH", str(home / "minari"))
