"""Batches `[T, N]` of transitions, from a policy acting in an env."""

from jrl.collectors._collect import State, collect, rollout, start
from jrl.collectors._collector import Collector
from jrl.collectors._episodes import track_episodes
from jrl.collectors._policy import Policy

__all__ = ["Collector", "Policy", "State", "collect", "rollout", "start", "track_episodes"]
