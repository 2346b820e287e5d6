from concurrent.futures import ThreadPoolExecutor

import jax
import numpy as np

from jrl._common.threads import inherited_settings


def current():
    settings = (jax.enable_x64, jax.default_device, jax.default_matmul_precision)
    return *(setting.value for setting in settings), jax.sharding.get_mesh().axis_names


def inside(settings):
    with settings():
        return current()


def test_another_thread_takes_the_settings_and_gives_them_back():
    device, defaults = jax.devices()[-1], current()
    with (
        jax.enable_x64(),
        jax.default_device(device),
        jax.default_matmul_precision("bfloat16"),
        jax.set_mesh(jax.sharding.Mesh(np.array([device]), "data")),
    ):
        settings = inherited_settings()
    with ThreadPoolExecutor(1) as thread:
        for _ in range(2):
            assert thread.submit(inside, settings).result() == (True, device, "bfloat16", ("data",))
            assert thread.submit(current).result() == defaults


def test_defaults_replace_what_the_other_thread_has_set():
    settings, defaults = inherited_settings(), current()
    with jax.enable_x64(), jax.set_mesh(jax.sharding.Mesh(np.array(jax.devices()), "data")):
        assert inside(settings) == defaults
