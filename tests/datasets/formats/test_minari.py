import contextlib
import json
import shutil
import subprocess
import sys
import warnings

import gymnasium
import h5py
import jax
import numpy as np
import pytest
from gymnasium import spaces
from hypothesis import given, settings
from hypothesis import strategies as st

import jrl
from jrl import specs
from jrl.datasets import DatasetError, from_rollout, load, save_minari
from tests.datasets.damage import HTML_PAGE, LFS_POINTER, mutate, replaced
from tests.datasets.writers import columns
from tests.trees import assert_same

minari = pytest.importorskip("minari")
EpisodeBuffer = minari.data_collector.EpisodeBuffer
MinariStorage = minari.dataset.minari_storage.MinariStorage

STORAGES = pytest.mark.parametrize("storage", ["hdf5", "arrow", "parquet"])
IMAGE = spaces.Box(0, 255, (32, 32, 3), np.uint8)
NESTED = spaces.Dict(
    arm=spaces.Box(-np.inf, np.inf, (2, 3), np.float64),
    parts=spaces.Tuple([spaces.Discrete(3), spaces.MultiDiscrete([2, 5]), spaces.MultiBinary(2)]),
)
ACTIONS = spaces.Tuple([spaces.Box(-1, 1, (1,)), spaces.Discrete(4)])


def write(folder, storage="hdf5", observations=NESTED, actions=ACTIONS, episodes=2, **options):
    """Have Minari write random episodes of 2, 3, ... steps. Returns its reader of them."""

    def draw(space, size):
        return jax.tree.map(
            lambda *x: list(x) if isinstance(x[0], str) else np.stack(x),
            *(space.sample() for _ in range(size)),
        )

    observations.seed(0)
    actions.seed(0)
    folder.mkdir(parents=True, exist_ok=True)
    writer = MinariStorage.new(folder / "data", observations, actions, None, storage, **options)
    writer.update_episodes(
        EpisodeBuffer(
            observations=draw(observations, size + 1),
            actions=draw(actions, size),
            rewards=np.arange(size) + 0.5,
            terminations=(np.arange(size) == size - 1) & (size % 2 == 0),
            truncations=(np.arange(size) == size - 1) & (size % 2 == 1),
            infos={"grid": np.ones((size + 1, 2, 2)), "step": {"t": np.arange(size + 1)}},
        )
        for size in range(2, 2 + episodes)
    )
    return writer


def assert_as_minari_reads(dataset, reader):
    assert len(dataset) == reader.total_steps
    for number in range(reader.total_episodes):
        (theirs,) = reader.get_episodes([number])
        ours, observations = dataset.episode(number), theirs["observations"]
        expected = {
            "observation": jax.tree.map(lambda x: x[:-1], observations),
            "action": theirs["actions"],
            "next": {
                "observation": jax.tree.map(lambda x: x[1:], observations),
                "reward": theirs["rewards"],
                "terminated": theirs["terminations"],
                "truncated": theirs["truncations"],
                "done": theirs["terminations"] | theirs["truncations"],
            },
        }
        assert_same(
            ours, jax.tree.map(lambda x: x.astype(jax.dtypes.canonicalize_dtype(x.dtype)), expected)
        )
        specs.check(dataset.observation_spec, ours["observation"], ours["next"]["done"].shape)
        specs.check(dataset.action_spec, ours["action"], ours["next"]["done"].shape)


@STORAGES
def test_nested_spaces_and_more_than_ten_episodes(tmp_path, storage):
    reader = write(tmp_path, storage, episodes=12)
    dataset = load(tmp_path)
    assert_as_minari_reads(dataset, reader)
    assert dataset.action_spec == (specs.Box((1,), low=-1, high=1), specs.Discrete(4))
    infos = load(tmp_path, infos=True)[:5]["infos"]
    assert (infos["grid"].shape, infos["step"]["t"].tolist()) == ((5, 2, 2), [0, 1, 0, 1, 2])


@STORAGES
@pytest.mark.parametrize("jpeg", [True, False])
def test_images(tmp_path, storage, jpeg):
    images = spaces.Dict(color=IMAGE, gray=spaces.Box(0, 255, (40, 32), np.uint8))
    reader = write(tmp_path, storage, images, jpeg_encoding=jpeg)
    assert_as_minari_reads(load(tmp_path), reader)
    expected = load(tmp_path)[:]
    edit(tmp_path, jpeg_encoding=not jpeg)
    assert_same(load(tmp_path)[:], expected)


def test_jpegs_of_equal_size(tmp_path):
    gray = spaces.Box(0, 255, IMAGE.shape, np.uint8)
    gray.sample = lambda: np.full(IMAGE.shape, 128, np.uint8)
    write(tmp_path, observations=gray)
    assert_same(load(tmp_path)[:]["observation"], np.full((5, *IMAGE.shape), 128, np.uint8))


@STORAGES
def test_text_is_left_out_and_discrete_values_count_from_zero(tmp_path, storage):
    observations = spaces.Dict(mission=spaces.Text(5), cell=spaces.Discrete(3))
    reader = write(tmp_path, storage, observations, spaces.Discrete(3, start=-1))
    with pytest.warns(UserWarning, match="left out 'observations.mission'"):
        dataset = load(tmp_path)
    assert dataset.observation_spec == {"cell": specs.Discrete(3)}
    actions = np.concatenate([episode["actions"] for episode in reader.get_episodes([0, 1])])
    assert dataset[:]["action"].tolist() == (actions + 1).tolist()


def test_minaris_own_collector_by_id_and_by_any_path():
    env = minari.DataCollector(gymnasium.make("CartPole-v1", max_episode_steps=12))
    env.action_space.seed(0)
    for seed in range(3):
        env.reset(seed=seed)
        while not any(env.step(env.action_space.sample())[2:4]):
            pass
    with warnings.catch_warnings(action="ignore"):
        theirs = env.create_dataset("mine/cartpole-v0", ref_min_score=10.0, ref_max_score=20.0)
    env.close()
    dataset = load("mine/cartpole-v0")
    assert_as_minari_reads(dataset, theirs.storage)
    assert dataset.normalized_score(15) == 50
    data = theirs.storage.data_path
    for place in (data, *data.parents[:3], data / "metadata.json", data / "main_data.hdf5"):
        assert_same(load(place)[:], dataset[:])
    with pytest.raises(FileNotFoundError, match="no Minari dataset of that id"):
        load("mine/cartpole-v1")


def test_untidy_folders(tmp_path):
    for storage in ("hdf5", "arrow"):
        write(tmp_path / storage, storage)
        data, expected = tmp_path / storage / "data", load(tmp_path / storage)[:]
        for path in sorted(data.rglob("*"), reverse=True):
            path.rename(path.with_name(path.name.upper().replace("HDF5", "H5")))
        (data / "notes").mkdir()
        (data / "._METADATA.JSON").write_text("stray")
        for place in (data.parent, *(p for p in data.rglob("*") if p.name[0] not in "n.")):
            assert_same(load(place)[:], expected)


def test_the_real_door_dataset(real_data, monkeypatch):
    monkeypatch.setenv("MINARI_DATASETS_PATH", str(real_data / "minari"))
    dataset = load("D4RL/door/human-v2")
    assert (len(dataset.episode_lengths), len(dataset)) == (25, 6729)
    assert dataset.episode_returns.mean() == pytest.approx(802.81, abs=0.005)
    assert dataset[:]["next"]["truncated"].sum() == 25
    assert_as_minari_reads(
        dataset, MinariStorage.read(real_data / "minari/D4RL/door/human-v2/data")
    )


def edit(folder, **changes):
    path = folder / "data" / "metadata.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def test_an_episode_one_observation_short(tmp_path):
    write(tmp_path, observations=spaces.Box(-1, 1, (2,)))
    with h5py.File(tmp_path / "data" / "main_data.hdf5", "a") as file:
        file["episode_1/observations"].resize(3, axis=0)
    with pytest.warns(UserWarning, match="final observation is missing in episode_1"):
        episode = load(tmp_path).episode(1)
    assert episode["next"]["truncated"].tolist() == [False, True]


def test_without_spaces_the_data_shows_its_structure(tmp_path):
    write(tmp_path, observations=spaces.Dict(eye=IMAGE, rest=NESTED))
    expected = load(tmp_path)[:]
    edit(tmp_path, observation_space=None, action_space=None)
    assert_same(load(tmp_path)[:], expected)
    (tmp_path / "data" / "metadata.json").unlink()
    assert_same(load(tmp_path)[:], expected)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_metadata_saved_by_an_editor(tmp_path, encoding):
    write(tmp_path)
    path, expected = tmp_path / "data" / "metadata.json", load(tmp_path)[:]
    metadata = json.loads(path.read_text()) | {"description": "été"}
    path.write_text(json.dumps(metadata, indent=2, ensure_ascii=False), encoding, newline="\r\n")
    assert_same(load(tmp_path)[:], expected)


@STORAGES
@pytest.mark.parametrize(
    ("damage", "cause"),
    [(lambda x: x[:-30], "cut off"), (lambda _: LFS_POINTER, "LFS"), (lambda _: HTML_PAGE, "HTML")],
)
def test_failed_downloads(tmp_path, storage, damage, cause):
    write(tmp_path, storage)
    name = "main_data.hdf5" if storage == "hdf5" else f"1/part-0.{storage}"
    for path in (tmp_path / "data" / name, tmp_path / "data" / "metadata.json"):
        with (
            replaced(path, damage(path.read_bytes())),
            pytest.raises(DatasetError, match=f"{path.name}: .*{cause}"),
        ):
            load(tmp_path)


def test_missing_episodes_and_bad_columns(tmp_path):
    write(tmp_path / "a", "arrow")
    shutil.rmtree(tmp_path / "a" / "data" / "1")
    with pytest.raises(DatasetError, match="'total_episodes' claims 2, but the data holds 1"):
        load(tmp_path / "a")
    write(tmp_path / "b")
    with h5py.File(tmp_path / "b" / "data" / "main_data.hdf5", "a") as file:
        file["episode_1/rewards"][1] = np.nan
        with pytest.raises(DatasetError, match="hdf5: episode_1: 'rewards' holds NaN in row 1"):
            load(tmp_path / "b")
        file["episode_0/rewards"].resize(1, axis=0)
        with pytest.raises(DatasetError, match="hdf5: episode_0: the columns differ in length"):
            load(tmp_path / "b")


@pytest.fixture(scope="module")
def written(tmp_path_factory):
    folder = tmp_path_factory.mktemp("minari")
    write(folder, "arrow")
    return folder


@settings(max_examples=300)
@given(data=st.data())
def test_any_metadata_gives_a_message_or_the_same_rewards(written, data):
    path = written / "data" / "metadata.json"
    content = json.dumps(mutate(data, json.loads(path.read_text()))).encode()
    with replaced(path, content), contextlib.suppress(DatasetError):
        assert load(written)[:]["next"]["reward"].tolist() == [0.5, 1.5, 0.5, 1.5, 2.5]


@pytest.mark.parametrize("name", ["CartPole-v1", "Pendulum-v1", "Blackjack-v1"])
def test_a_rollout_saves_as_a_dataset_that_minari_opens(name):
    env = jrl.envs.from_gymnasium(name, num_envs=2)
    batch = jrl.collectors.rollout(env, None, jax.random.key(0), 30)
    env.close()
    save_minari(batch, "mine/rollout-v0", env=env)
    theirs, dataset = minari.load_dataset("mine/rollout-v0"), load("mine/rollout-v0")
    assert theirs.total_steps == 60
    assert list(minari.list_local_datasets()) == ["mine/rollout-v0"]
    assert theirs.action_space == gymnasium.make(name).action_space
    assert theirs.observation_space.contains(jax.tree.map(lambda x: x[0], theirs[0].observations))
    assert_as_minari_reads(dataset, theirs.storage)

    expected = jax.tree.map(lambda x: np.concatenate(np.swapaxes(x, 0, 1)), batch)
    expected["next"]["done"][[29, 59]] = True
    expected["next"]["truncated"] |= expected["next"]["done"] & ~expected["next"]["terminated"]
    assert_same(dataset[:], expected)
    assert_same(
        from_rollout(jax.tree.map(lambda x: x.swapaxes(0, 1), batch), time_axis=1)[:], expected
    )


def test_a_rollout_of_one_env_keeps_its_axes():
    batch = load(columns())[np.arange(11)[:, None]]
    assert_same(from_rollout(batch)[:], load(columns())[:])


def test_saved_images_are_exact(tmp_path):
    write(tmp_path / "a", observations=spaces.Dict(eye=IMAGE, rest=NESTED), jpeg_encoding=False)
    dataset = load(tmp_path / "a")
    folder = save_minari(dataset, "copy-v0", root=tmp_path)
    assert_as_minari_reads(dataset, minari.MinariDataset(folder / "data").storage)


def test_saving_loses_nothing(tmp_path):
    dataset = load(columns())
    save_minari(dataset, "a-v0", root=tmp_path)
    with pytest.raises(FileExistsError):
        save_minari(dataset.select(0), "a-v0", root=tmp_path)
    with pytest.raises(ValueError, match="a Minari id looks like"):
        save_minari(dataset, "../b-v0", root=tmp_path)
    with pytest.raises(ValueError, match="has a slash"):
        save_minari(
            load(columns() | {"observations": {"a/b": np.zeros(12)}}), "b-v0", root=tmp_path
        )
    assert [path.name for path in tmp_path.iterdir()] == ["a-v0"]
    assert_same(load(tmp_path)[:], dataset[:])


LIMITED = """
import resource, sys, numpy as np, jrl
size = 2000
data = {"observations": np.ones((size, 50)), "actions": np.ones(size), "rewards": np.ones(size)}
data = jrl.datasets.load(data | dict.fromkeys(("terminals", "timeouts"), np.arange(size) % 20 == 0))
whole = jrl.datasets.save_minari(data, "whole-v0", root=sys.argv[1]) / "data/main_data.hdf5"
for limit in (whole.stat().st_size - 1, 200_000, 3000, 0):
    resource.setrlimit(resource.RLIMIT_FSIZE, (limit, limit))
    try:
        jrl.datasets.save_minari(data, "cut-v0", root=sys.argv[1])
    except OSError as error:
        print(error)
"""


@pytest.mark.skipif(sys.platform == "win32", reason="needs a limit on the size of files")
def test_a_failed_write_raises_and_leaves_nothing(tmp_path):
    command = [sys.executable, "-B", "-c", LIMITED, tmp_path]
    printed = subprocess.run(command, check=True, capture_output=True, text=True).stdout
    assert printed.count(f"File too large: '{tmp_path / 'cut-v0'}'") == 4
    assert [path.name for path in tmp_path.iterdir()] == ["whole-v0"]
