import importlib.metadata
import json
from types import SimpleNamespace

import pytest

from jrl._common.extras import require

GIT = {"vcs": "git", "commit_id": "abc"}


@pytest.mark.parametrize(
    ("origin", "command"),
    [
        ({"url": "file:///jrl", "dir_info": {}}, 'pip install ".[x]"'),
        ({"url": "file:///jrl", "dir_info": {"editable": True}}, 'pip install -e ".[x]"'),
        ({"url": "file:///jrl.whl"}, 'pip install "jrl[x] @ file:///jrl.whl"'),
        ({"url": "file:///jrl", "vcs_info": GIT}, '"jrl[x] @ git+file://localhost/jrl@abc"'),
        ({"url": "ssh://host/jrl", "vcs_info": GIT}, '"jrl[x] @ git+ssh://host/jrl@abc"'),
    ],
)
def test_a_missing_extra_is_installed_from_where_jrl_came(origin, command, monkeypatch):
    installed = SimpleNamespace(read_text=lambda _: json.dumps(origin))
    monkeypatch.setattr(importlib.metadata, "distribution", lambda _: installed)
    with pytest.raises(ModuleNotFoundError) as error:
        require("a_module_that_is_absent", "x")
    assert str(error.value).endswith(command)
