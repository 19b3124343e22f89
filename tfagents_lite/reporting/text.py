"""Users' text, made safe to show on a terminal or in a picture."""

import re

# Control characters, lone surrogates, and the marks that reverse the text after them.
_UNPRINTABLE = re.compile(r"[\x00-\x1f\x7f-\x9f\ud800-\udfff\u202a-\u202e\u2066-\u2069]")


def printable(text: str, keep: str = "") -> str:
    """`text` with an escape such as `\\r` for each control character that is not in `keep`."""
    return _UNPRINTABLE.sub(lambda x: x[0] if x[0] in keep else ascii(x[0])[1:-1], text)
