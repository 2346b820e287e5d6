import os
import subprocess
import sys
import threading

import jax
import numpy as np
import pytest
import torch
from tensordict import TensorDict
from torchrl.collectors import Collector
from torchrl.data import LazyTensorStorage, SamplerWithoutReplacement, TensorDictReplayBuffer
from torchrl.envs import ExplorationType, GymEnv, exploration_type, set_exploration_type

import jrl
from bridge import data_loader, prefetch


def test_a_replay_buffer():
    buffer = TensorDictReplayBuffer(
        storage=LazyTensorStorage(12), sampler=SamplerWithoutReplacement(), batch_size=4
    )
    buffer.extend(TensorDict(x=torch.arange(12), batch_size=[12]))
    batches = list(prefetch(buffer))
    assert all(isinstance(batch["x"], jax.Array) for batch in batches)
    assert sorted(np.concatenate([batch["x"] for batch in batches])) == list(range(12))


def test_a_collector_that_reuses_its_output():
    def collect(consume):
        torch.manual_seed(0)
        env = GymEnv("CartPole-v1")
        env.set_seed(0)
        collector = Collector(env, None, frames_per_batch=5, total_frames=20, return_same_td=True)
        try:
            return [batch["next"]["observation"] for batch in consume(collector)]
        finally:
            collector.shutdown()

    expected = collect(lambda collector: [batch.clone() for batch in collector])
    np.testing.assert_array_equal(collect(lambda c: list(prefetch(c))), torch.stack(expected))


def test_the_source_and_the_caller_keep_their_own_exploration_type():
    entered, checked = threading.Event(), threading.Event()

    def source():
        with set_exploration_type(ExplorationType.RANDOM):
            entered.set()
            checked.wait(60)
            yield [exploration_type() is ExplorationType.RANDOM, torch.is_grad_enabled()]

    with torch.no_grad():
        batches = prefetch(source())
    assert entered.wait(60)
    assert exploration_type() is None
    with set_exploration_type(ExplorationType.DETERMINISTIC):
        checked.set()
        assert list(batches) == [[True, False]]


def test_errors_of_the_source_and_of_conversion_arrive_in_order():
    def source():
        yield torch.ones(1)
        raise OSError("disk")

    for batches, error in [
        (prefetch(source()), OSError),
        (prefetch(iter([torch.ones(1), torch.tensor([2**40])])), ValueError),
    ]:
        assert next(batches).tolist() == [1]
        with pytest.raises(error):
            next(batches)
        for again in (next, list, list):
            with pytest.raises(RuntimeError, match=f"raised {error.__name__}.*no batch since"):
                again(batches)


@pytest.mark.parametrize("error", [OSError, KeyboardInterrupt])
def test_a_loop_after_an_error_starts_the_source_again(error):
    errors = [error]

    class Flaky:
        def __iter__(self):
            yield torch.tensor(0)
            if errors:
                raise errors.pop()
            yield torch.tensor(1)

    batches = prefetch(Flaky())
    with pytest.raises(error):
        list(batches)
    assert [[x.item() for x in batches] for _ in range(2)] == [[0, 1], [0, 1]]


def test_each_loop_is_an_epoch_until_it_is_closed():
    with prefetch(data_loader(torch.arange(3))) as batches:
        assert next(batches).item() == 0
        assert [[x.item() for x in batches] for _ in range(3)] == [[1, 2], [0, 1, 2], [0, 1, 2]]
    assert list(batches) == []


def test_an_offline_agent_trains_for_several_epochs():
    state, flag = torch.randn(8, 3), torch.zeros(8, 1, dtype=torch.bool)
    after = {"observation": state, "reward": torch.ones(8, 1), "done": flag, "terminated": flag}
    data = TensorDict(observation=state, action=torch.zeros(8, 1), next=after, batch_size=[8])
    with prefetch(data_loader(data, 4)) as batches:
        agent, spec = jrl.agents.TD3BC(hidden=(8,)), jrl.specs.Box((1,), low=-1, high=1)
        run = jrl.train(agent, batches, steps=7, action_spec=spec, progress=False)
    assert run.state.agent.updates == 7


def test_abandoning_an_endless_source_stops_the_thread():
    threads = set()

    def endless():
        while True:
            threads.add(threading.current_thread())
            yield torch.ones(1)

    batches = prefetch(endless())
    next(batches)
    del batches
    (thread,) = threads
    thread.join(60)
    assert not thread.is_alive()


SHARDED = """
import itertools, jax, pytest, torch, bridge
from jax.sharding import NamedSharding, PartitionSpec

sharding = NamedSharding(jax.make_mesh((4,), ("data",)), PartitionSpec("data"))
data = {"x": torch.arange(16.0).view(8, 2), "scale": torch.tensor(2.0)}
batches = bridge.prefetch(itertools.repeat(data), device=sharding)
batch = next(batches)
assert batch["x"].sharding == sharding and batch["scale"].is_fully_replicated
assert [shard.data.shape for shard in batch["x"].addressable_shards] == [(2, 2)] * 4
assert torch.equal(bridge.to_torch(batch)["x"], data["x"])
with pytest.raises(ValueError, match="'x' has shape .6,.*drop_last"):
    next(bridge.prefetch([{"x": torch.ones(6)}], device=sharding))
assert bridge.to_jax(data, device=jax.devices()[3])["x"].device == jax.devices()[3]
with jax.default_device(jax.devices()[2]):
    assert next(bridge.prefetch([data]))["x"].device == jax.devices()[2]
"""


def test_a_sharding_as_device_and_a_clean_exit_with_the_thread_running():
    devices = {"JAX_PLATFORMS": "cpu", "JAX_NUM_CPU_DEVICES": "4"}
    done = subprocess.run(
        [sys.executable, "-c", SHARDED], env=os.environ | devices, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr
