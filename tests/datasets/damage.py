"""Ways in which files go wrong."""

import contextlib
import io
import json
import warnings

import numpy as np
from hypothesis import strategies as st

LFS_POINTER = b"version https://git-lfs.github.com/spec/v1\noid sha256:4d7a\nsize 12345\n"
HTML_PAGE = b"\n<!DOCTYPE html>\n<html><body>403 Forbidden</body></html>"


JSON = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.text("a./0", max_size=4),
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(st.just("type"), inner),
    max_leaves=3,
)


def mutate(data, node):
    """Replace or drop one value, anywhere in some JSON or in a string of JSON within it."""
    if isinstance(node, str) and node.startswith("{"):
        return json.dumps(mutate(data, json.loads(node)))
    if not (isinstance(node, dict | list) and node and data.draw(st.integers(0, 5))):
        return data.draw(JSON)
    node = node.copy()
    key = data.draw(st.sampled_from(list(node) if isinstance(node, dict) else range(len(node))))
    if data.draw(st.integers(0, 5)):
        node[key] = mutate(data, node[key])
    else:
        del node[key]
    return node


def npy_header(shape, dtype="<f4"):
    stream = io.BytesIO()
    header = {"descr": dtype, "fortran_order": False, "shape": shape}
    np.lib.format.write_array_header_1_0(stream, header)
    return stream.getvalue()


@contextlib.contextmanager
def replaced(path, content):
    original = path.read_bytes()
    path.write_bytes(content)
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    finally:
        path.write_bytes(original)
