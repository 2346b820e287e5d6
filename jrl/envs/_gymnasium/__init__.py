"""Stepping copies of a Gymnasium env, for every source that has Gymnasium's interface."""
