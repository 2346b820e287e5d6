import pytest

pytest.register_assert_rewrite("tests.bridge.updates.twins")
