"""Saving to and loading from local files, folders and buffers."""
