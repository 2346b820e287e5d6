"""Environments from any source, behind one protocol and with one transition layout."""

from jrl.envs._env import Env

__all__ = ["Env"]
