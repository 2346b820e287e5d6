import shutil

import pytest

from tests.training import child


@pytest.fixture(scope="package")
def finished(tmp_path_factory):
    """The directory of a finished run, and that run."""
    directory = tmp_path_factory.mktemp("run")
    return directory, child.dqn(directory, tensorboard=True)


@pytest.fixture
def directory(finished, tmp_path):
    """A copy of that directory, with only its last checkpoint."""
    return shutil.copytree(finished[0], tmp_path / "run", ignore=shutil.ignore_patterns("480"))
