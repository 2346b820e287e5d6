"""Agents for envs in which several act at once."""
