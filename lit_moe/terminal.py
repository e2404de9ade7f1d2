"""Writing a user's text to a terminal so that it stays text."""

import re

CONTROLS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")


def printable(text: str) -> str:
    """Spell out the characters that a terminal would obey; keep line feeds and tabs."""
    return CONTROLS.sub(lambda match: ascii(match[0])[1:-1], text)
