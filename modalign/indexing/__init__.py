"""Embed a folder of pictures and sounds once, and search it."""

from modalign.indexing.building import index
from modalign.indexing.searching import Hit, Index, search

__all__ = ["Hit", "Index", "index", "search"]
