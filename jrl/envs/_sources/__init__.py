"""One file for each source of envs. Each has a `from_...` function that returns an `Env`."""
