"""Small host envs with known transitions. Workers import this file, so it stays light."""

import os
import time

import gymnasium
import numpy as np
from gymnasium import spaces

LIMIT = 3


class Counter(gymnasium.Env):
    """Observes `[t, tag]`, where the tag is drawn for each episode, and earns t.

    Action 1 terminates, and step `limit` truncates. One output buffer is reused throughout.
    """

    observation_space = spaces.Box(0, 1000, (2,), np.float32)
    action_space = spaces.Discrete(2)

    def __init__(self, limit=LIMIT):
        self.metadata = {}
        self.limit, self.buffer = limit, np.zeros(2, np.float32)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.buffer[:] = 0, self.np_random.random()
        return self.show(), {}

    def step(self, action):
        self.buffer[0] += 1
        t = int(self.buffer[0])
        return self.show(), float(t), bool(action == 1), t >= self.limit, {}

    def show(self):
        return self.buffer


class CopyingCounter(Counter):
    """For Gymnasium's same-step mode, which keeps the final observation without copying it."""

    def show(self):
        return self.buffer.copy()


class Gate(gymnasium.Env):
    """Observes `[t, tag]`, with a tag of 0 to 2 for each episode. Action (t + tag) % 3 is illegal.

    Step `LIMIT` ends the episode: with no legal action left where the tag is 0, and otherwise as a
    time-out. `info` has `t` in every step, and `success`, for the tag 0, in the last.
    """

    action_space = spaces.Discrete(3)

    def __init__(self, where="info", render_mode=None):
        self.metadata, self.where, self.render_mode, self.tag = {}, where, render_mode, 0
        self.observation_space = spaces.Box(0, 9, (2,), np.float32)
        if where == "observation":
            parts = {"observation": self.observation_space, "action_mask": spaces.MultiBinary(3)}
            self.observation_space = spaces.Dict(parts)

    def reset(self, *, seed=None, options=None):
        self.t, self.tag = 0, (self.tag + 1 if seed is None else seed) % 3
        return self.show()

    def step(self, action):
        assert action != (self.t + self.tag) % 3, "an illegal action"
        self.t += 1
        (observation, info), over = self.show(), self.t == LIMIT
        info |= {"success": self.tag == 0} if over else {}
        return observation, 1.0, over and self.tag == 0, over and self.tag > 0, info

    def render(self):
        return np.full((5, 6, 3), 10 * self.tag + self.t, np.uint8)

    def show(self):
        state, stuck = np.array([self.t, self.tag], np.float32), (self.t, self.tag) == (LIMIT, 0)
        mask = {
            "action_mask": ((np.arange(3) != (self.t + self.tag) % 3) & ~np.bool_(stuck))
            * np.int8(1)
        }
        if self.where == "observation":
            return {"observation": state} | mask, {"t": self.t}
        return state, {"t": self.t} | mask


class MethodGate(Gate):
    """Tells its mask by a method, as sb3-contrib's envs do."""

    def show(self):
        state, info = super().show()
        self.mask = info.pop("action_mask")
        return state, info

    def action_masks(self):
        return self.mask


class Echo(gymnasium.Env):
    """Observes the last action, in the same space, and refuses one that is outside it."""

    def __init__(self, space):
        self.observation_space = self.action_space = space

    def reset(self, *, seed=None, options=None):
        self.observation_space.seed(seed)
        return self.observation_space.sample(), {}

    def step(self, action):
        assert self.action_space.contains(action), action
        return action, 0.0, False, False, {}


class Scripted(gymnasium.Env):
    """Returns a valid nested observation, but its first step returns what it is told to."""

    observation_space = spaces.Dict(
        arm=spaces.Dict(angle=spaces.Box(-1, 1, (2,), np.float32)), gear=spaces.Discrete(3, start=1)
    )
    action_space = spaces.Discrete(2)

    def __init__(self, **changes):
        self.changes = changes

    def reset(self, *, seed=None, options=None):
        return {"arm": {"angle": np.zeros(2, np.float32)}, "gear": 1}, {}

    def step(self, action):
        values = self.reset()[0] | {"reward": 1.0, "terminated": False} | self.changes
        reward, terminated = values.pop("reward"), values.pop("terminated")
        return values, reward, terminated, False, {}


class Unpicklable(Exception):
    def __init__(self, first, second):
        super().__init__(f"{first} {second}")
        self.callback = lambda: None


class Faulty(Counter):
    """Fails in the chosen way on action 1."""

    def __init__(self, how, parent=None):
        super().__init__()
        self.how = how
        if how == "build" and os.getpid() != parent:
            raise OSError("no licence for this simulator")

    def step(self, action):
        if action == 1 and self.how == "raise":
            raise Unpicklable("the simulator", "blew up")
        if action == 1 and self.how == "exit":
            os._exit(7)
        if action == 1 and self.how == "hang":
            print("stepping", flush=True)
            time.sleep(600)
        return super().step(action)


class Introspect(gymnasium.Env):
    """Observes whether its process was spawned, and whether JAX has started there."""

    observation_space = spaces.MultiBinary(2)
    action_space = spaces.Discrete(1)

    def reset(self, *, seed=None, options=None):
        import multiprocessing

        from jax._src import xla_bridge

        spawned = type(multiprocessing.current_process()).__name__ == "SpawnProcess"
        return np.array([spawned, xla_bridge.backends_are_initialized()], np.int8), {}

    def step(self, action):
        return self.reset()[0], 0.0, False, False, {}


class ParallelCounter:
    """`Counter`, or another env, as the single agent of a PettingZoo parallel env."""

    possible_agents = ("solo",)

    def __init__(self, make=Counter, **options):
        self.env = make(**options)
        self.render, self.render_mode = self.env.render, self.env.render_mode

    def observation_space(self, agent):
        return self.env.observation_space

    def action_space(self, agent):
        return self.env.action_space

    def reset(self, seed=None, options=None):
        self.agents = ["solo"]
        return tuple({"solo": value} for value in self.env.reset(seed=seed))

    def step(self, actions):
        result = self.env.step(actions["solo"])
        self.agents = [] if result[2] or result[3] else ["solo"]
        return tuple({"solo": value} for value in result)

    def close(self):
        pass


class Trio:
    """Observations of size 3, 2 and 2, and a sensor that two have. `b` leaves after one step."""

    possible_agents = ("a", "b", "c")

    def observation_space(self, agent):
        parts = {"vector": spaces.Box(0, 9, (3 if agent == "a" else 2,), np.float32)}
        if agent != "c":
            parts["sensor"] = spaces.Box(1, 9, (4,), np.uint8)
        return spaces.Dict(parts)

    def action_space(self, agent):
        return spaces.Discrete(3) if agent == "a" else spaces.Box(-1, 1, (2,), np.float32)

    def observe(self):
        return {
            name: {k: np.full(s.shape, self.t + 1, s.dtype) for k, s in space.items()}
            for name in self.agents
            for space in [self.observation_space(name)]
        }

    def reset(self, seed=None, options=None):
        self.t, self.agents = 0, list(self.possible_agents)
        return self.observe(), {}

    def step(self, actions):
        assert sorted(actions) == self.agents
        self.t += 1
        observations = self.observe()
        rewards = {name: 1.0 + self.possible_agents.index(name) for name in self.agents}
        terminations = {name: name == "b" for name in self.agents}
        truncations = dict.fromkeys(self.agents, self.t == LIMIT)
        self.agents = [n for n in self.agents if not (terminations[n] or truncations[n])]
        return observations, rewards, terminations, truncations, {}

    def close(self):
        pass
