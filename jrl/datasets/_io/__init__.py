"""Bytes to arrays: files, containers and codecs. Nothing here knows what a transition is."""
