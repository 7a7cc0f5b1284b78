"""What a browser would make of a display."""

from xml.etree import ElementTree


def parse(html):
    """Strictly, so that anything left unescaped fails."""
    return ElementTree.fromstring(f"<body>{html}</body>")


def text_of(html):
    return " ".join(parse(html).itertext())


def plots(html):
    return {svg.findtext("title"): svg for svg in parse(html).iter("svg")}
