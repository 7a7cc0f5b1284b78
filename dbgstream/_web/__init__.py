"""The web page and its HTTP routes, which docs/web.md describes."""

from .server import serve_page, serve_recording

__all__ = ["serve_page", "serve_recording"]
