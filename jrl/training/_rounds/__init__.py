"""The rounds of a run. In each, a loader gathers a batch and a loop learns from it."""
