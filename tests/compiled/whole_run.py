"""The program that `train` runs after any warm-up, lowered for devices that need not be here."""

import dataclasses

import jax
import numpy as np
from jax.sharding import Mesh

from jrl._common.flat import Flat
from jrl._common.seeds import seed_words
from jrl.batch import DATA_AXIS
from jrl.training import _mesh
from jrl.training._plan import make_plan
from jrl.training._rounds import driver, loaders, loops, programs
from jrl.training._rounds.metrics import Totals


def lower(agent, source, *, steps, devices):
    mesh = Mesh(np.array(devices), DATA_AXIS)
    everywhere = jax.NamedSharding(mesh, jax.P())

    def shapes(tree):
        return jax.tree.map(
            lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=everywhere),
            jax.eval_shape(lambda tree: tree, tree),
        )

    plan = make_plan(agent, source, steps, None, mesh=mesh if mesh.size > 1 else None)
    loop = plan.loop
    if isinstance(loop, loops.OffPolicy):
        loop = dataclasses.replace(loop, fixed_length=devices[0].platform != "cpu")
    if plan.env is None:
        data = plan.source.data.to_device(None if plan.mesh is None else mesh.abstract_mesh)
        loader = loaders.Samples(data, agent.batch_size, loop.span)
    else:
        loader = driver.compiled_loader(plan)
    given = plan.constants(), loader, Flat.of(plan.agent), seed_words(0), np.int32(0)
    constants, loader, agent, seed, count = map(shapes, given)
    if plan.env is None and plan.mesh is not None:
        split = jax.NamedSharding(mesh, jax.P(DATA_AXIS))
        loader = jax.tree.map(lambda x: x.update(sharding=split) if x.ndim else x, loader)
    with _mesh.data_parallel(plan.mesh):
        start = programs.seeded_state.lower(loop, plan.jax_env, agent, seed)
        state = shapes(start.out_info)
        if plan.mesh is not None:
            placed = start.compile().output_shardings
            state = jax.tree.map(lambda x, sharding: x.update(sharding=sharding), state, placed)
        state = Flat.of(state)
        _, readings = programs.whole_round.eval_shape(loop, constants, state, loader)
        totals = shapes(Totals.of(*readings))
        return programs.ROUNDS[devices[0].platform == "cpu"].lower(
            loop, constants, state, totals, loader, count
        )
