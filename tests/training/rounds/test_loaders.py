import functools

import jax
import pytest
from numpy.testing import assert_allclose

import bridge
import jrl
from jrl.agents import IQL
from jrl.specs import Discrete
from jrl.training._rounds import loaders
from tests.agents import tiny

train = functools.partial(jrl.train, progress=False)
OFFLINE = IQL(hidden=(8,), batch_size=16)


def assert_same(first, second, **tolerance):
    jax.tree.map(functools.partial(assert_allclose, **tolerance), first, second)


@pytest.mark.parametrize("n_step", [1, 3])
def test_a_dataset_without_room_on_the_device_gives_the_same_run(monkeypatch, n_step):
    agent, data = OFFLINE.replace(n_step=n_step), tiny.dataset(True)
    on_device = train(agent, data, steps=10)
    monkeypatch.setattr(loaders, "free_bytes", lambda device: data.nbytes)
    monkeypatch.delattr(type(data).__base__, "to_device")
    on_host = train(agent, data, steps=10, report_every=4)
    assert_same(on_host.state.agent, on_device.state.agent, rtol=1e-5, atol=1e-7)
    assert on_host.metrics["step"].tolist() == [4, 8, 10]


def test_any_iterable_of_batches_trains_an_offline_agent():
    batches = [tiny.dataset(True)[i : i + 16] for i in (0, 16)]
    options = {"steps": 5, "action_spec": Discrete(2)}
    again_and_again = train(OFFLINE, batches, **options)
    tensordicts = [bridge.to_torch(batch, batch_size=[16]) for batch in batches * 3]
    assert_same(
        train(OFFLINE, bridge.prefetch(tensordicts), **options).policy, again_and_again.policy
    )
    with pytest.raises(ValueError, match="ran out"):
        train(OFFLINE, iter(batches), **options)
    with pytest.raises(TypeError, match=r"bridge\.prefetch"):
        train(OFFLINE, tensordicts, **options)
    with pytest.raises(ValueError, match="Pass action_spec="):
        train(OFFLINE, batches, steps=5)
