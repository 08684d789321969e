"""Showing URLs, and what libraries say of them, without their secrets."""

from __future__ import annotations

import re
import urllib.parse

# A password may have any character in it, so it reaches to the last "@".
_LOGIN = re.compile(r"(?<=//)([^/@]*:.*|[^/]*)@")
_QUERY = re.compile(r"\?(.*?)(?=::|$)")
_SHORTEST_SECRET = 4  # A shorter piece is more likely a word of the message.


def shown(url: str) -> str:
    """Leave out the user, the password and the query."""
    if 0 <= url.find("?") < url.rfind("@") and "?" in "".join(_LOGIN.findall(url)):
        return url.partition("//")[0] + "//..."  # Either mark may be part of a secret.
    return _QUERY.sub("", _LOGIN.sub("", url))


def without_secrets(text: str, url: str) -> str:
    """Blank out the parts of a URL that `shown` leaves out, however a message has cut them up."""
    visible = shown(url)
    pieces = set(re.split(r"[:/?&=@#;]", url))
    pieces |= {urllib.parse.unquote(piece) for piece in pieces}
    for piece in sorted(pieces, key=len, reverse=True):
        if len(piece) >= _SHORTEST_SECRET and piece not in urllib.parse.unquote(visible) + visible:
            text = text.replace(piece, "***")
    return text
