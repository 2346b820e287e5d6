"""One training job, as jrl and each of its peers would run it.

The peers need versions of Gymnasium and gymnax that jrl does not, so every job runs in a process of
its own, and a peer's in the environment that `make peers` builds.
"""
