import collections
import warnings

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch
from hypothesis import given, settings
from tensordict import (
    LazyStackedTensorDict,
    NonTensorStack,
    TensorDict,
    TensorDictParams,
    TypedTensorDict,
    UnbatchedTensor,
    lazy_stack,
)

from bridge import to_jax, to_torch, torch_function
from tests.bridge.data.trees import Pair, assert_same, tensordicts

pytestmark = pytest.mark.filterwarnings("ignore:left out non-tensor")
Point = collections.namedtuple("Point", "x y")


def round_trip(data, **options):
    # jit sorts the keys, and refuses whatever is not an array.
    batch = to_jax(data, **options)
    return to_torch(jax.tree.map(lambda leaf: leaf, batch), like=data, **options)


def agents(*batch_size):
    """Observations of size 3, 2 and 2, and a sensor that only two agents have."""
    members = [TensorDict(observation=torch.randn(*batch_size, n)) for n in (3, 2, 2)]
    for member in members:
        member.batch_size = batch_size
    for member in members[1:]:
        member["sensor"] = torch.randn(*batch_size, 4)
    return lazy_stack(members, len(batch_size))


def masked():
    with warnings.catch_warnings(action="ignore"):
        return torch.masked.masked_tensor(torch.ones(2), torch.tensor([True, False]))


class TestRoundTrip:
    @settings(max_examples=300)
    @given(tensordicts())
    def test_any_tensordict_comes_back(self, data):
        assert all(isinstance(leaf, jax.Array) for leaf in jax.tree.leaves(to_jax(data)))
        assert_same(round_trip(data), data)

    @pytest.mark.filterwarnings("ignore:copied in spite")
    @settings(max_examples=100)
    @given(tensordicts())
    def test_any_tensordict_comes_back_without_copies(self, data):
        assert_same(round_trip(data, copy=False), data)

    @pytest.mark.parametrize(
        "data",
        [
            torch.tensor(2.5),
            [torch.ones(2), (torch.zeros(0, 3), None, 4), "text"],
            {"b": torch.arange(2), "a": {"names": ["x", "y"]}, "c": {}, "step": 3},
            collections.OrderedDict(z=torch.ones(1), a=torch.ones(2)),
            Point(torch.ones(1), TensorDict(a=torch.ones(2), batch_size=[2], device="cpu")),
            {1: torch.ones(1), 0: torch.zeros(1)},
            LazyStackedTensorDict(batch_size=[2]),
            lazy_stack([TensorDict(x=torch.ones(n), batch_size=[n]) for n in (2, 3)]),
        ],
    )
    def test_bare_tensors_and_containers_come_back(self, data):
        assert_same(round_trip(data), data)

    def test_memory_mapped_files_are_read_and_never_written(self, tmp_path):
        data = TensorDict(a=torch.arange(4), n={"b": torch.ones(4, 2)}, batch_size=[4])
        mapped = data.memmap(tmp_path)
        back = round_trip(mapped)
        assert_same(back, data.to("cpu").lock_())
        back.zero_()
        assert (TensorDict.load_memmap(tmp_path) == data).all()

    def test_64_bits_come_back_whole_under_x64(self, x64):
        data = TensorDict(id=torch.tensor([2**40]), x=torch.tensor([0.1], dtype=torch.float64))
        assert_same(round_trip(data), data)

    def test_wrapper_classes_come_back(self):
        class State(TypedTensorDict):
            x: torch.Tensor

        state = State(x=torch.ones(2), batch_size=[2])
        assert_same(round_trip(state), state)
        params = TensorDictParams(TensorDict.from_module(torch.nn.Linear(2, 3)))
        assert_same(round_trip(params), params)

    def test_unbatched_tensors_keep_their_shape(self):
        member = TensorDict(table=UnbatchedTensor(torch.randn(5)), batch_size=[2])
        back = round_trip(lazy_stack([member, member], 1))
        assert isinstance(back[:, 0]["table"], UnbatchedTensor)
        assert back[:, 0]["table"].tolist() == member["table"].tolist()

    @pytest.mark.filterwarnings("ignore:The PyTorch API of nested tensors")
    def test_nested_tensors_of_every_layout(self):
        rows = [torch.randn(1, 2), torch.randn(3, 2)]
        jagged = torch.nested.nested_tensor(rows, layout=torch.jagged)
        assert to_jax(jagged)["offsets"].tolist() == [0, 1, 4]
        holes = torch.nested.narrow(
            torch.randn(2, 4), 1, torch.tensor([0, 1]), torch.tensor([2, 3]), torch.jagged
        )
        for data in (jagged.transpose(1, 2), holes):
            assert_same(round_trip(data), data)
        assert_same(round_trip(torch.nested.nested_tensor(rows)).unbind(), tuple(rows))


class TestLazyStacks:
    def test_an_agent_only_key_survives(self):
        data = TensorDict(agents=agents(5), batch_size=[5])
        batch = to_jax(data)
        assert jax.tree.map(jnp.shape, batch["agents"]) == (
            {"observation": (5, 3)},
            {"observation": (5, 2), "sensor": (5, 4)},
            {"observation": (5, 2), "sensor": (5, 4)},
        )
        assert_same(to_torch(batch, like=data), data)
        assert_same(to_torch(batch, batch_size=5), data)

    @pytest.mark.parametrize("axis", [0, 1, 2])
    def test_alike_members_become_one_array(self, axis):
        members = [TensorDict(x=torch.randn(2, 3, 4), batch_size=[2, 3]) for _ in range(5)]
        stack = lazy_stack(members, axis)
        np.testing.assert_array_equal(to_jax(stack)["x"], stack["x"])

    @pytest.mark.parametrize("axis", [0, 1, 2])
    def test_steps_of_unlike_agents_are_stacked_per_agent(self, axis):
        steps = [agents(2) for _ in range(4)]
        data = LazyStackedTensorDict(*steps, stack_dim=axis, stack_dim_name="time")
        batch = to_jax(data)
        expected = torch.stack([step[:, 1]["sensor"] for step in steps], min(axis, 1))
        np.testing.assert_array_equal(batch[1]["sensor"], expected)
        assert_same(to_torch(batch, like=data), data)


class TestTemplate:
    like = TensorDict(
        id=torch.arange(4),
        pixels=torch.ones(4, 2, dtype=torch.uint8),
        agents=agents(4),
        task="reach",
        batch_size=[4],
        names=["env"],
    )

    def test_new_keys_are_added_and_dropped_ones_stay_out(self):
        batch = {"extra": {"x": jnp.ones((4, 2))}, "id": jnp.arange(4)}
        back = to_torch(batch, like=self.like)
        assert list(back.keys()) == ["id", "task", "extra"]
        assert (back["extra"].batch_size, back["extra"].names) == ((4,), ["env"])

    def test_batch_size_replaces_the_leading_axes(self):
        batch = jax.tree.map(lambda x: np.stack([x] * 7), to_jax(self.like))
        back = to_torch(batch, like=self.like, batch_size=[7, 4])
        assert (back.names, back["agents"].batch_size) == ([None, "env"], (7, 4, 3))
        assert_same(back[6], self.like)

    def test_a_leaf_that_changed_kind_keeps_its_dtype(self):
        back = to_torch({"pixels": jnp.full((4, 2), 0.5)}, like=self.like)
        assert back["pixels"].tolist() == [[0.5, 0.5]] * 4

    @pytest.mark.parametrize(
        ("value", "dtype"),
        [(256, torch.uint8), (-1, torch.uint8), (-1, torch.uint64), (1e6, torch.float16)],
    )
    def test_a_value_that_does_not_fit_the_template_is_refused(self, value, dtype):
        with pytest.raises(ValueError, match=rf"'x' holds {value}.*{dtype}"):
            to_torch({"x": jnp.array([value])}, like=TensorDict(x=torch.zeros(1, dtype=dtype)))

    @pytest.mark.parametrize(
        ("batch", "like", "options", "message"),
        [
            ({"id": np.zeros(3)}, like, {}, r"'id' has shape \[3\].*batch size \[4\]"),
            ({"n": {"x": np.zeros(3)}}, None, {"batch_size": 2}, r"'n.x' has shape \[3\]"),
            ({"agents": ({}, {})}, like, {}, "'agents' has 2 members, but 3"),
            ({"x": np.zeros(3)}, lazy_stack([TensorDict(x=1)] * 2), {}, "'x'.*lazy stack of 2"),
            ({}, lazy_stack([TensorDict(x=1)] * 2), {"batch_size": 3}, "lazy stack of 2"),
            ({"third": np.zeros(1)}, Pair(torch.ones(1)), {}, "'third' is not a field of Pair"),
            (
                {},
                TensorDict(s=NonTensorStack("a", "b"), batch_size=[2]),
                {"batch_size": 3},
                "'s' holds one object per sample",
            ),
        ],
    )
    def test_a_batch_that_does_not_fit_is_refused(self, batch, like, options, message):
        with pytest.raises(ValueError, match=message):
            to_torch(batch, like=like, **options)

    def test_without_a_template(self):
        key = jax.random.key(3)
        back = to_torch({"key": key, "pair": (jnp.ones(2), np.zeros(2)[::-1]), "n": 1, "s": ["a"]})
        assert back.batch_size == ()
        assert back["key"].tolist() == jax.random.key_data(key).tolist()
        assert (back["pair", "1"].tolist(), back["n"].item(), back["s"]) == ([0, 0], 1, ["a"])


class TestBadInput:
    def test_non_tensor_entries_are_named(self):
        data = TensorDict(a=torch.ones(1), task="reach", n={"note": None})
        with pytest.warns(UserWarning, match="non-tensor entries: 'task', 'n.note'"):
            assert jax.tree.map(jnp.shape, to_jax(data)) == {"a": (1,), "n": {}}

    @pytest.mark.parametrize("copy", [True, False])
    @pytest.mark.parametrize(
        "ids",
        [
            torch.tensor([0, 2**32]),
            torch.tensor([-(2**31) - 1]),
            torch.tensor([1e300], dtype=torch.float64),
            np.array([2**31]),
        ],
    )
    def test_64_bit_values_never_wrap(self, ids, copy):
        with pytest.raises(ValueError, match=r"'collector\.ids' holds .* does not fit"):
            to_jax({"collector": {"ids": ids}}, copy=copy)

    def test_the_extremes_that_fit_are_kept(self):
        assert to_jax(torch.tensor([-(2**31), 2**31 - 1])).tolist() == [-(2**31), 2**31 - 1]
        assert to_jax(torch.tensor([np.inf], dtype=torch.float64)).tolist() == [np.inf]

    @pytest.mark.parametrize(
        ("call", "message"),
        [
            (lambda: to_jax("text"), "no tensor in this str"),
            (lambda: to_jax({"s": torch.eye(2).to_sparse()}), "'s' is a sparse"),
            (lambda: to_jax({"x": torch.empty(2, dtype=torch.bits8)}), "'x' .* cannot cross"),
            (lambda: to_jax({"m": masked()}), "'m' .* a MaskedTensor does not hold"),
            (lambda: to_jax(torch.ones(1), device="cpu"), "jax.Device"),
            (lambda: to_torch({"x": np.zeros(2, jnp.int4)}), "'x' has dtype int4"),
            (lambda: to_torch({0: jnp.zeros(2)}), "has the key 0"),
            (lambda: to_torch({"f": jax.tree_util.Partial(max, jnp.ones(1))}), "'f' is a Partial"),
        ],
    )
    def test_what_cannot_cross_is_named(self, call, message):
        with pytest.raises(TypeError, match=message):
            call()


@pytest.mark.filterwarnings("ignore:copied in spite")
@pytest.mark.parametrize("copy", [True, False])
def test_strides_and_lazy_flags_are_read_correctly(copy):
    grid = torch.arange(12.0).view(3, 4)
    z = torch.tensor([1 + 2j])
    views = [grid.T, grid[:1].expand(5, 4), grid[:, ::2], z.conj(), z.conj().imag]
    views += [grid.clone().requires_grad_() * 2, torch.nn.Parameter(grid.bfloat16().T)]
    for array, view in zip(to_jax(views, copy=copy), views, strict=True):
        assert array.tolist() == view.tolist()


@pytest.mark.parametrize("name", ["bfloat16", "float8_e4m3fn", "float8_e5m2", "uint32"])
def test_unusual_dtypes_keep_their_values(name):
    array = to_jax(torch.tensor([0.0, 1.0, 6.0]).to(getattr(torch, name)))
    assert (array.dtype.name, array.tolist()) == (name, [0, 1, 6])
    for source in (array, np.asarray(array)):
        back = to_torch(source)
        assert (back.dtype, back.float().tolist()) == (getattr(torch, name), [0, 1, 6])


def test_every_way_of_crossing_shares_one_compilation():
    traces = []
    step = jax.jit(lambda x: traces.append(x) or x + 1)
    square = torch.ones(4, 4)
    with warnings.catch_warnings(action="ignore"):
        for tensor in (square, square.T, torch.ones(17)[1:].view(4, 4), square.double()):
            step(to_jax(tensor))
            step(to_jax(tensor, copy=False))
    step(jnp.ones((4, 4)))
    assert len(traces) == 1


@pytest.mark.parametrize("dtype", [">f4", ">f8", ">i2", ">i8"])
def test_big_endian_arrays_keep_their_values(dtype):
    data = {"x": np.array([1, 258], dtype)}
    assert torch_function(lambda data: data["x"])(data).tolist() == [1, 258]
    for convert in (to_jax, to_torch):
        assert convert(data)["x"].tolist() == [1, 258]
        with pytest.warns(UserWarning, match="'x' .in the other byte order"):
            assert convert(data, copy=False)["x"].tolist() == [1, 258]


@pytest.mark.parametrize("convert", [to_jax, to_torch])
@pytest.mark.parametrize("dtype", [np.longdouble, [("a", "f4")]])
def test_a_dtype_that_the_other_side_lacks_is_refused_by_key(convert, dtype):
    with pytest.raises(TypeError, match=r"'next\.x' has dtype .* lacks"):
        convert({"next": {"x": np.zeros(2, dtype)}})
