"""Self-contained HTML pages: templates, and media and charts packed into them."""

from modalign.pages.data_uris import figure_uri, media_uri
from modalign.pages.rendering import page_path, render

__all__ = ["figure_uri", "media_uri", "page_path", "render"]
