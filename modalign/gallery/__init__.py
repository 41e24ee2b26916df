"""Embed a folder of pictures and sounds once, and search it."""

from modalign.gallery.indexing import index
from modalign.gallery.searching import Hit, Index, search

__all__ = ["Hit", "Index", "index", "search"]
