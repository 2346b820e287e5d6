"""Random TensorDicts of every kind, and an exact comparison of them."""

import math

import torch
from hypothesis import strategies as st
from tensordict import (
    LazyStackedTensorDict,
    NonTensorData,
    NonTensorStack,
    TensorClass,
    TensorDict,
    is_non_tensor,
    is_tensor_collection,
    is_tensorclass,
)

DTYPES = [
    getattr(torch, name)
    for name in "bool uint8 int16 int32 int64 bfloat16 float16 float32 float64 complex64".split()  # noqa: SIM905
]
KEYS = ["z", "a", "next", "a.b", "0", "values"]
SHAPES = st.lists(st.integers(0, 3), max_size=2).map(tuple)


class Pair(TensorClass):
    first: torch.Tensor
    second: object = None
    label: str = "unnamed"


def noise(shape, dtype):
    """Values that survive the trip through 32 bits, and differ from call to call."""
    values = torch.randint(0, 2 if dtype is torch.bool else 100, shape)
    return (values / 4 if dtype.is_floating_point else values).to(dtype)


@st.composite
def tensors(draw, batch_size):
    shape, dtype = (*batch_size, *draw(SHAPES)), draw(st.sampled_from(DTYPES))
    layout = draw(st.sampled_from(["contiguous", "transposed", "stepped", "expanded", "offset"]))
    if layout == "transposed":
        return noise(shape[::-1], dtype).permute(tuple(range(len(shape)))[::-1])
    if layout == "stepped":
        return noise((*shape, 2), dtype)[..., 0]
    if layout == "expanded":
        return noise((), dtype).expand(shape)
    start = int(layout == "offset")
    return noise((math.prod(shape) + start,), dtype)[start:].view(shape)


@st.composite
def entries(draw, batch_size, depth):
    kinds = ["tensor", "tensor", "text"] + ["collection"] * 2 * (depth > 0)
    if len(batch_size) == 1 and batch_size[0] > 0:
        kinds += ["jagged", "texts"]
    match draw(st.sampled_from(kinds)):
        case "tensor":
            return draw(tensors(batch_size))
        case "text":
            return NonTensorData(
                draw(st.sampled_from(["x", None, {"k": 1}])), batch_size=batch_size
            )
        case "texts":
            return NonTensorStack(*(f"text {i}" for i in range(batch_size[0])))
        case "jagged":
            dtype = draw(st.sampled_from([torch.float32, torch.int64]))
            rows = [noise((draw(st.integers(1, 3)), 2), dtype) for _ in range(batch_size[0])]
            return torch.nested.nested_tensor(rows, layout=torch.jagged)
    extra = draw(st.lists(st.integers(1, 3), max_size=1))
    return draw(collections((*batch_size, *extra), depth - 1))


@st.composite
def collections(draw, batch_size, depth):
    kinds = ["plain", "tensorclass"] + ["alike", "unlike"] * (math.prod(batch_size or [0]) > 0)
    kind = draw(st.sampled_from(kinds))
    if kind == "plain":
        return draw(plain(batch_size, depth))
    if kind == "tensorclass":
        second = draw(st.none() | entries(batch_size, depth))
        return Pair(draw(tensors(batch_size)), second, "pair", batch_size=batch_size)
    axis = draw(st.integers(0, len(batch_size) - 1))
    rest = batch_size[:axis] + batch_size[axis + 1 :]
    if kind == "unlike":
        members = [draw(plain(rest, depth, str(i))) for i in range(batch_size[axis])]
    else:
        first = draw(plain(rest, depth))
        members = [refilled(first) for _ in range(batch_size[axis])]
    return LazyStackedTensorDict(*members, stack_dim=axis)


@st.composite
def plain(draw, batch_size, depth, member=""):
    keys = draw(st.lists(st.sampled_from(KEYS), max_size=3, unique=True))
    values = [draw(entries(batch_size, depth)) for _ in keys]
    # tensordict cannot name a stack in which one key has different kinds of entry.
    keys = [k if type(v) is torch.Tensor else k + member for k, v in zip(keys, values, strict=True)]
    return TensorDict(dict(zip(keys, values, strict=True)), batch_size)


@st.composite
def tensordicts(draw):
    torch.manual_seed(0)
    batch_size = draw(SHAPES)
    result = draw(collections(batch_size, depth=2))
    if draw(st.booleans()):
        result.names = ["env", "time"][2 - len(batch_size) :]
    return result.lock_() if draw(st.booleans()) else result


def refilled(value):
    """The same structure with other numbers."""
    if isinstance(value, torch.Tensor):
        return value.clone() if value.is_nested else noise(value.shape, value.dtype)
    if is_non_tensor(value):
        return value.clone()
    if is_tensorclass(value):
        return type(value).from_tensordict(refilled(value._tensordict))
    if isinstance(value, LazyStackedTensorDict):
        return LazyStackedTensorDict(*map(refilled, value.tensordicts), stack_dim=value.stack_dim)
    return TensorDict({key: refilled(entry) for key, entry in value.items()}, value.batch_size)


def assert_same(actual, expected):
    """Equal in class, order, metadata and every bit. `==` and `keys()` overlook most of that."""
    if isinstance(expected, torch.Tensor):
        assert (actual.dtype, actual.shape) == (expected.dtype, expected.shape)
        assert actual.layout == expected.layout
        rows = (
            (actual.unbind(), expected.unbind()) if expected.is_nested else ([actual], [expected])
        )
        assert all(torch.equal(a, b) for a, b in zip(*rows, strict=True))
        return
    assert type(actual) is type(expected)
    if is_tensor_collection(expected):
        for attribute in ("batch_size", "names", "device", "is_locked"):
            assert getattr(actual, attribute) == getattr(expected, attribute), attribute
    if is_non_tensor(expected):
        assert actual.tolist() == expected.tolist()
    elif is_tensorclass(expected):
        assert actual._non_tensordict == expected._non_tensordict
        assert_same(actual._tensordict, expected._tensordict)
    elif isinstance(expected, LazyStackedTensorDict):
        assert actual.stack_dim == expected.stack_dim
        assert_same(actual.tensordicts, expected.tensordicts)
    elif hasattr(expected, "items"):
        assert list(actual.keys()) == list(expected.keys())
        assert_same(list(actual.values()), list(expected.values()))
    elif isinstance(expected, list | tuple):
        for a, b in zip(actual, expected, strict=True):
            assert_same(a, b)
    else:
        assert actual == expected
