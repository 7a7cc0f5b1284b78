"""The web page and its HTTP routes, which docs/web.md describes."""

from .server import serve_page

__all__ = ["serve_page"]
