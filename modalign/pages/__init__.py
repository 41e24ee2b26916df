"""Self-contained HTML pages: templates, and media and charts packed into them."""

from modalign.pages.data_uris import figure_uri, media_uri
from modalign.pages.rendering import render

__all__ = ["figure_uri", "media_uri", "render"]
