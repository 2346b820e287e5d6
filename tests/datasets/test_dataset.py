import pickle
import threading

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jrl import replay, specs
from jrl.datasets import _dataset, load, normalized_score
from jrl.datasets._statistics import summarize
from tests.datasets.writers import columns, pairs
from tests.trees import assert_same

KEY = jax.random.key(0)


@pytest.fixture(scope="module")
def dataset():
    return load(columns())


def test_indexing_keeps_the_order_and_shape_asked_for(dataset):
    assert dataset[[10, 0, 4, 0]]["observation"][:, 0].tolist() == [204, 0, 100, 0]
    assert dataset[-1]["observation"].tolist() == [204, 1]
    assert dataset[-1]["next"]["reward"].shape == ()
    assert dataset[np.zeros((2, 3), np.uint8)]["action"].shape == (2, 3, 1)
    assert dataset[[]]["observation"].shape == (0, 2)
    assert_same(dataset[::-3], dataset[jnp.array([10, 7, 4, 1])])
    assert_same(dataset[dataset[:]["next"]["done"]], dataset[[3, 5, 10]])


@pytest.mark.parametrize(
    ("index", "error"),
    [(11, IndexError), ([0, -12], IndexError), (0.5, TypeError), ("action", TypeError)],
)
def test_a_bad_index_is_refused(dataset, index, error):
    with pytest.raises(error):
        dataset[index]


def test_batches_are_copies_that_fit_the_specs(dataset):
    batch = dataset[:]
    specs.check(dataset.observation_spec, batch["observation"], (11,))
    specs.check(dataset.action_spec, batch["action"], (11,))
    batch["observation"][:] = batch["next"]["reward"][:] = -1
    assert_same(dataset[:], load(columns())[:])


def test_sampling_is_uniform_and_the_same_on_host_and_device(dataset):
    batch = dataset.sample(KEY, 11_000)
    names, counts = np.unique(batch["observation"][:, 0], return_counts=True)
    assert names.tolist() == [name for name, _ in pairs(dataset)]
    assert np.abs(counts - 1000).max() < 130
    assert_same(batch, dataset.to_device().sample(KEY, 11_000))


def test_the_device_form_is_an_argument_of_jit_scan_and_vmap(dataset):
    @jax.jit
    def run(data, keys):
        return jax.lax.scan(lambda _, key: (None, data.sample(key, 4)), None, keys)[1]

    device, keys = dataset.to_device(), jax.random.split(KEY, 3)
    batches = run(device, keys)
    assert_same(jax.tree.map(lambda x: x[2], batches), dataset.sample(keys[2], 4))
    assert_same(batches, jax.vmap(lambda key: device.sample(key, 4))(keys))
    assert_same(jax.jit(lambda data, i: data[i])(device, jnp.array([-1, 2])), dataset[[10, 2]])
    assert len(device) == 11
    run(dataset.rescale_rewards(2).to_device(), keys)
    assert run._cache_size() == 1


@pytest.mark.parametrize("platform", ["cuda", "tpu"])
def test_device_sampling_lowers(dataset, platform):
    for data in (dataset, dataset.windows(2, 2, goal=1)):
        leaves, structure = jax.tree.flatten(data.to_device())

        def sample(leaves, key, structure=structure):
            device = jax.tree.unflatten(structure, leaves)
            return device.sample(key, 4), device[jnp.arange(2)]

        assert jax.export.export(jax.jit(sample), platforms=[platform])(leaves, KEY).mlir_module()


def test_sampling_the_host_form_under_jit_says_what_to_do(dataset):
    with pytest.raises(TypeError, match="to_device"):
        jax.jit(lambda key: dataset.sample(key, 4))(KEY)


@pytest.mark.parametrize("successors", [False, True])
def test_only_the_selected_episodes_move_to_the_device(successors):
    chosen = load(columns(successors=successors)).select([2, 1])
    device = chosen.to_device()
    assert_same(device[:], chosen[:])
    assert max(len(leaf) for leaf in jax.tree.leaves(device)) == 8


def test_each_epoch_has_every_transition_once_in_a_new_order(dataset):
    batches = list(dataset.epochs(KEY, 4, count=2))
    assert [len(b["action"]) for b in batches] == [4, 4, 3] * 2
    assert isinstance(batches[0]["action"], jax.Array)
    first, second = (
        np.concatenate([b["observation"] for b in batches])[:, 0].reshape(2, 11).tolist()
    )
    assert sorted(first) == sorted(second) == [name for name, _ in pairs(dataset)]
    assert first != second
    assert_same(batches[:2], list(dataset.epochs(KEY, 4, drop_last=True)))
    with pytest.raises(ValueError, match="no batch of 12"):
        dataset.epochs(KEY, 12, drop_last=True, count=None)


def test_endless_epochs_stop_when_abandoned(dataset):
    before = set(threading.enumerate())
    batches = dataset.epochs(KEY, 11, count=None)
    assert len([next(batches) for _ in range(5)]) == 5
    (thread,) = set(threading.enumerate()) - before
    del batches
    assert not thread.is_alive()


@pytest.mark.parametrize("kind", [replay.Buffer, replay.HostBuffer])
def test_fill_adds_everything_in_order(dataset, kind, monkeypatch):
    monkeypatch.setattr(_dataset, "CHUNK_BYTES", 72)
    buffer = dataset.fill(kind.create(dataset[0], capacity=16))
    assert buffer.size == 11
    batch = buffer.sample(KEY, 64)[1]
    assert_same({key: batch[key] for key in dataset[0]}, dataset[batch["index"]])


def test_episodes(dataset):
    assert dataset.episode_lengths.tolist() == [4, 2, 5]
    assert dataset.episode_returns.tolist() == [10, 6, 15]
    assert_same(dataset.episode(1), dataset[4:6])
    assert_same(dataset.episode(-1), dataset[6:])
    best = dataset.select(dataset.episode_returns > 6)
    assert_same(best[:], dataset[np.r_[:4, 6:11]])
    assert dataset.select([1, 0]).episode_returns.tolist() == [6, 10]
    with pytest.raises(ValueError, match="no episode"):
        dataset.select([])


def test_split_shares_no_episode():
    dataset = load(columns([3] * 20, [True] * 20))
    train, validation = dataset.split(KEY, 0.75)
    assert (len(train.episode_lengths), len(validation.episode_lengths)) == (15, 5)
    assert sorted(pairs(train) + pairs(validation)) == pairs(dataset)
    assert not {a // 100 for a, _ in pairs(train)} & {a // 100 for a, _ in pairs(validation)}
    assert pairs(dataset.split(jax.random.key(1), 0.75)[1]) != pairs(validation)
    assert len(dataset.split(KEY, 0.999)[1]) == 3
    with pytest.raises(ValueError, match="two episodes"):
        dataset.select(0).split(KEY)


def test_statistics_are_exact_far_from_zero_and_across_chunks(monkeypatch):
    monkeypatch.setattr(_dataset, "CHUNK_BYTES", 100)
    data = columns([50, 50], [True, True])
    far = (1e6 + np.random.default_rng(0).normal(size=(100, 2))).astype(np.float32)
    dataset = load(data | {"observations": {"far": far}})
    found = dataset.statistics()
    for name, figure in found._asdict().items():
        np.testing.assert_allclose(figure["far"], getattr(np, name)(far.astype(float), 0), 1e-6)
    assert dataset.statistics("reward").mean == 25.5
    assert dataset.statistics("action").max == data["actions"].max(0)


@pytest.mark.parametrize("successors", [False, True])
def test_normalising_treats_successors_alike_and_leaves_pixels(successors):
    data = columns(successors=successors)
    for key in {"observations", "next_observations"} & data.keys():
        data[key] = {"state": data[key], "pixels": data[key].astype(np.uint8)}
    dataset = load(data)
    before, after = dataset[:], dataset.normalize_observations()[:]
    state = before["observation"]["state"]
    for old, new in ((before, after), (before["next"], after["next"])):
        expected = (old["observation"]["state"] - state.mean(0)) / (state.std(0) + 1e-3)
        np.testing.assert_allclose(new["observation"]["state"], expected, atol=1e-6)
        assert_same(new["observation"]["pixels"], old["observation"]["pixels"])
    statistics = dataset.statistics()
    assert_same(
        dataset.select(0).normalize_observations(statistics)[0], jax.tree.map(lambda x: x[0], after)
    )
    acting = jax.jit(lambda s, x: s.normalize(x))(statistics, before["observation"])
    np.testing.assert_allclose(acting["state"], after["observation"]["state"], atol=1e-6)
    assert_same(dataset[:], before)
    assert dataset.normalize_observations().select(0).observations_normalized
    assert not dataset.observations_normalized


def test_nan_observations_cannot_be_normalised():
    data = columns()
    data["observations"][2, 0] = np.nan
    with pytest.raises(ValueError, match=r"'observation'.*NaN"):
        load(data).normalize_observations()


def test_rescaled_rewards_reach_batches_and_returns(dataset):
    scaled = dataset.rescale_rewards(np.float64(2), shift=-1)
    assert_same(scaled[:]["next"]["reward"], 2 * dataset[:]["next"]["reward"] - 1)
    assert scaled.episode_returns.tolist() == [16, 9, 25]
    assert dataset.episode_returns.tolist() == [10, 6, 15]


@pytest.mark.parametrize(
    ("task", "random", "expert"),
    [
        ("hopper_medium-v2.hdf5", -20.272305, 3234.3),
        ("HalfCheetah-v5", -280.178953, 12135.0),
        ("walker2d-medium-replay-v2", 1.629008, 4592.3),
        ("ant-expert-v2", -325.6, 3879.7),
        ("antmaze-large-play-v2", 0, 1),
        ("Ant_maze_big-maze_noisy_multistart_True_multigoal_False_sparse.hdf5", 0, 1),
        ("maze2d-umaze-dense-v1", 68.537689, 193.66285642381482),
        ("bullet-hopper_medium.hdf5", 20.058972, 1441.8059623430963),
    ],
)
def test_normalized_scores(task, random, expert):
    np.testing.assert_allclose(normalized_score(task, [random, expert]), [0, 100])


def test_an_unknown_task_has_no_score(dataset):
    with pytest.raises(ValueError, match=r"'the dict' names no task.*hopper"):
        dataset.normalized_score(1.0)


def test_a_dataset_pickles(dataset):
    assert_same(pickle.loads(pickle.dumps(dataset))[:], dataset[:])


def test_float64_is_kept_under_x64(x64):
    data = {key: value.astype(np.float64) for key, value in columns().items()}
    batch = load(data).to_device().sample(KEY, 2)
    assert batch["observation"].dtype == batch["next"]["reward"].dtype == np.float64


def test_statistics_hold_beyond_what_float32_can_count():
    chunk = np.tile(np.float32([999, 1001]), 2**19)
    statistics = summarize(chunk for _ in range(34))
    assert (statistics.mean, statistics.std) == (1000, 1)
