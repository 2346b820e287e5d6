import jax
import numpy as np
import pytest
import torch
from tensordict import LazyStackedTensorDict, TensorDict
from torchrl import data as rl
from torchrl.envs import RewardScaling

import bridge
from jrl.replay import Buffer, HostBuffer, Prioritized, Slices, Uniform, WithoutReplacement
from tests.replay.data import EXAMPLE, contents, filled, key, steps
from tests.trees import assert_same


@pytest.fixture(autouse=True)
def small_pieces(monkeypatch):
    monkeypatch.setattr("bridge.data._replay._PIECE_BYTES", 100)


def tensors(batch):
    return bridge.to_torch(batch, batch_size=batch["action"].shape)


def source_of(batch, capacity=10, storage=rl.LazyTensorStorage, **options):
    source = rl.TensorDictReplayBuffer(storage=storage(capacity), **options)
    for piece in batch.split(5):
        source.extend(piece.clone())
    return source


@pytest.mark.parametrize("kind", [HostBuffer, Buffer])
@pytest.mark.parametrize("storage", [rl.LazyTensorStorage, rl.LazyMemmapStorage, rl.ListStorage])
@pytest.mark.parametrize("count", [7, 13])
def test_contents_cross_both_ways_oldest_first(kind, storage, count):
    buffer = bridge.from_replay_buffer(source_of(tensors(steps(range(count))), 10, storage), kind)
    expected = steps(np.arange(count)[-10:])
    assert (type(buffer), buffer.capacity, buffer.sampler) == (kind, 10, Uniform())
    assert_same(contents(buffer), expected)
    back = bridge.to_replay_buffer(buffer.add(steps([20])), batch_size=4)
    assert (back[:].exclude("index") == tensors(steps([*range(count), 20][-10:]))).all()
    assert back.sample().batch_size == (4,)


def test_envs_stay_apart_and_priorities_stay_with_their_rows(sum_tree):
    ids = np.arange(14).reshape(7, 2)
    source = rl.TensorDictPrioritizedReplayBuffer(
        alpha=0.5, beta=0.7, storage=rl.LazyTensorStorage(10, ndim=2)
    )
    for rows in (ids[:4], ids[4:]):
        source.extend(tensors(steps(rows.T)).set("td_error", 20.0 - torch.tensor(rows.T)))
    buffer = bridge.from_replay_buffer(source)
    assert buffer.sampler == Prioritized(0.5, 0.7, 1e-8)
    np.testing.assert_array_equal(contents(buffer)["action"], ids[2:])
    np.testing.assert_allclose(buffer.priorities(buffer.indices()), 20 - ids[2:], rtol=1e-6)

    back = bridge.to_replay_buffer(buffer)
    assert back[:]["action"].tolist() == ids[2:].T.tolist()
    batch = back.sample(64)
    expected = ((20 - batch["action"]) / 7) ** (-0.5 * 0.7)
    torch.testing.assert_close(batch["priority_weight"], expected)
    assert back.sampler.default_priority == 20


def test_samplers_carry_over_and_draw_on_the_other_side():
    for sampler in (WithoutReplacement(), Slices(3)):
        buffer = HostBuffer.create(EXAMPLE, 12, sampler).add(
            steps(range(12), np.arange(12) % 3 == 2)
        )
        back = bridge.to_replay_buffer(buffer)
        drawn = back.sample(12)["action"]
        if sampler == Slices(3):
            assert (drawn.reshape(4, 3) % 3 == torch.arange(3)).all()
        else:
            assert sorted(drawn.tolist()) == list(range(12))
        assert bridge.from_replay_buffer(back).sampler == sampler


def test_a_change_of_trajectory_id_becomes_a_truncation():
    batch = tensors(steps(range(9), np.arange(9) == 6))
    batch["collector", "traj_ids"] = torch.tensor([0, 0, 0, 0, 1, 1, 1, 2, 2])
    after = contents(bridge.from_replay_buffer(source_of(batch)))["next"]
    assert np.flatnonzero(after["done"]).tolist() == [3, 6]
    assert np.flatnonzero(after["truncated"]).tolist() == [3]
    assert np.flatnonzero(after["terminated"]).tolist() == [6]


@pytest.mark.parametrize("storage", [rl.LazyTensorStorage, rl.ListStorage])
def test_slices_follow_ids_where_there_are_no_flags(storage):
    batch = TensorDict(action=torch.arange(9), run=torch.arange(9) // 3, batch_size=[9])
    sampler = rl.SliceSampler(num_slices=2, traj_key="run")
    buffer = bridge.from_replay_buffer(source_of(batch, 10, storage, sampler=sampler, batch_size=6))
    assert set(buffer.sample(key(0), 50)[1]["action"][:, 0]) == {0, 3, 6}


def test_items_of_unlike_shapes_make_a_round_trip():
    source = rl.ReplayBuffer(storage=rl.ListStorage(5))
    items = [
        TensorDict(x=torch.ones(n, 2), y=torch.arange(n), n=torch.tensor(n)) for n in (1, 3, 2)
    ]
    for item in items:
        source.add(item)
    buffer = bridge.from_replay_buffer(source)
    assert contents(buffer)["mask"].sum(1).tolist() == [1, 3, 2]
    back = bridge.to_replay_buffer(buffer)
    assert all((back[i].exclude("index") == item).all() for i, item in enumerate(items))
    assert back.sample(8).batch_size == (8,)
    with pytest.raises(ValueError, match="need a HostBuffer"):
        bridge.from_replay_buffer(source, Buffer)


def test_unlike_agents_make_a_round_trip():
    agents = [TensorDict(seen=torch.rand(4, n), batch_size=[4]) for n in (3, 2)]
    agents[1]["sensor"] = torch.rand(4)
    batch = TensorDict(agents=LazyStackedTensorDict(*agents, stack_dim=1), batch_size=[4])
    buffer = bridge.from_replay_buffer(source_of(batch, 4))
    expected = jax.tree.map(np.asarray, bridge.to_jax(batch))
    assert_same(contents(buffer), expected)
    assert_same(contents(bridge.from_replay_buffer(bridge.to_replay_buffer(buffer))), expected)


def test_wide_integers_are_kept_on_the_host_and_refused_on_the_device():
    source = source_of(TensorDict(id=torch.tensor([0, 2**32]), batch_size=[2]))
    assert contents(bridge.from_replay_buffer(source))["id"].tolist() == [0, 2**32]
    with pytest.raises(ValueError, match="'id' holds 4294967296"):
        bridge.from_replay_buffer(source, Buffer)


def test_options_reach_the_other_side(tmp_path):
    source = source_of(tensors(steps(range(8))))
    buffer = bridge.from_replay_buffer(source, capacity=3, sampler=Slices(2), directory=tmp_path)
    assert buffer.sample(key(0), 5)[1]["action"].shape == (5, 2)
    assert contents(buffer)["action"].tolist() == [5, 6, 7]
    storage = rl.LazyMemmapStorage(3)
    assert bridge.to_replay_buffer(buffer, storage=storage).storage is storage
    assert len(bridge.to_replay_buffer(HostBuffer.create(EXAMPLE, 3))) == 0


def test_what_does_not_cross_is_named():
    batch = tensors(steps(range(4)))
    with pytest.warns(UserWarning, match="'note'"):
        bridge.from_replay_buffer(source_of(batch.clone().set_non_tensor("note", "text")))
    scaled = source_of(batch, transform=RewardScaling(0, 2))
    with pytest.raises(ValueError, match="has transforms"):
        bridge.from_replay_buffer(scaled)
    assert bridge.from_replay_buffer(scaled, as_stored=True).size == len(scaled)
    with pytest.raises(ValueError, match="SliceSamplerWithoutReplacement: choose one"):
        bridge.from_replay_buffer(
            source_of(batch, sampler=rl.SliceSamplerWithoutReplacement(slice_len=2))
        )
    with pytest.raises(ValueError, match="empty"):
        bridge.from_replay_buffer(rl.ReplayBuffer(storage=rl.LazyTensorStorage(3)))
    with pytest.raises(ValueError, match="room for 2; this buffer needs ndim=1 and room for 4"):
        bridge.to_replay_buffer(filled(HostBuffer, 4), storage=rl.LazyTensorStorage(2))
