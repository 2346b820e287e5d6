"""Envs around an env."""
