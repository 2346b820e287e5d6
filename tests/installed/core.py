"""Run by `make installed`, outside the checkout, with nothing but the core installed."""

import importlib.util
import sys
from pathlib import Path

import jax

import jrl

assert Path(jrl.__file__).is_relative_to(sys.prefix), f"{jrl.__file__} is not the installed copy"
assert Path(jrl.__file__).with_name("py.typed").exists()
assert importlib.util.find_spec("torch") is None
for name in jrl.__all__:
    getattr(jrl, name)

env = jrl.envs.from_gymnasium("CartPole-v1", num_envs=8)
jrl.train(jrl.agents.PPO(), env, steps=20_000, directory="run", progress=False)
score = jrl.evaluate(jrl.training.load_policy("run"), env, episodes=16).mean()
assert score > 100, f"PPO scores {score}, where a random policy scores 22"
print(f"The core alone trains PPO to a return of {score:.0f}.")

rollout = jrl.collectors.rollout(env, None, jax.random.key(0), 8)
Path("episodes.zarr").mkdir()
Path("episodes.zarr/.zgroup").write_text('{"zarr_format": 2}')
needs = {
    "zarr": lambda: jrl.datasets.load("episodes.zarr"),
    "envpool": lambda: jrl.envs.from_envpool("Pong-v5"),
    "jaxmarl": lambda: jrl.envs.from_jaxmarl("MPE_simple_spread_v3"),
    "playground": lambda: jrl.envs.from_playground("CartpoleBalance"),
    "plot": lambda: jrl.results.load("run").plot(),
    "torch": lambda: importlib.import_module("bridge"),
    "gymnax": lambda: jrl.envs.from_gymnax("CartPole-v1"),
    "datasets": lambda: jrl.datasets.save_minari(rollout, "random-v0", root="minari", env=env),
    "tensorboard": lambda: jrl.train(
        jrl.agents.A2C(), env, steps=1, directory="b", tensorboard=True
    ),
}
for extra, use in needs.items():
    try:
        use()
        message = "no error"
    except ModuleNotFoundError as error:
        message = str(error)
    assert f'pip install "jrl[{extra}] @ ' in message, f"without '{extra}': {message}"
    print(message)
