"""Keeps a config's secrets out of files and messages.

An option may refer to an environment variable, as in `${env:HF_TOKEN}`, which is read only when the
component is called. A secret that is written out is stored as such a reference too, so whoever
needs it later is asked for a variable, and is never given a placeholder.
"""

import json
import os
import re
from collections.abc import Iterator, Sequence
from typing import Any
from urllib.parse import unquote

REFERENCE = re.compile(r"\$\{env:(\w+)\}")

# The endings of names. Most options that end in `token` or `key` name a word or a column.
_PASSWORD_NAME = re.compile(r"(password|passwd|passphrase)s?$|(^|_)pwd$|_pass$")
_ORDINARY_PASS = re.compile(
    r"(^|_)(forward|backward|low|high|band|first|second|last|one|two|single|multi|per|n|num)_pass$"
)
_SECRET_NAME = re.compile(
    r"^(token|pass)$|(secret|credential|authorization|webhook(_url)?)s?$"
    r"|(^|_)(auth|cookie|(access|api|auth|bearer|hf|hub|private|refresh|secret|session)_?tokens?"
    r"|(access|account|api|auth|encryption|private|secret)_?key(s|_id)?)$"
)
_RANDOM = re.compile(r"(?=[A-Za-z]*[0-9])[A-Za-z0-9]{16}|[A-Za-z0-9]{24}")
_LONG_WORD = re.compile(r"[\w-]{20,}")
_SPECIAL_TOKEN = re.compile(r"[a-z]+(_[a-z]+)+_?\d{0,4}")  # As in reserved_special_token_0.
# A column's name has few of these, and random text has many.
_SWITCH = re.compile(r"[a-z](?=[A-Z0-9])|[A-Z](?=[0-9])|[0-9](?=[A-Za-z])")
# In text. Group 1 is the secret.
_SECRET_PARTS = (
    # user:password@host, unless a port follows the colon.
    re.compile(r"://([^\s/:\[]*:(?!\d+[/?\s]|:)(?:(?!://)[^\n@])*(?:@[^\s/@?]*)*)@"),
    # What looks like a port may begin a password. Only on the web do paths often have an @.
    re.compile(r"(?<!http)(?<!https)://([^\s/:\[]*:\d+[/? ](?:(?!://)[^\n@=])*)@"),
    re.compile(r"(?i)https?://([^\s/?#]+)@"),
    re.compile(r"://([\w-]*[A-Za-z0-9]{32}[\w-]*)@"),  # token@host
    re.compile(r"(?i)\?((?:[^\s?#'\"]*[&-])?sig(?:nature)?=[^\s#'\"]+)"),  # All of it expires.
    re.compile(r"(?i)\bauthorization: *([^\n'\"]+)"),
)
_ASSIGNMENT = re.compile(  # name=value, or Header-Name: value
    r"""(?<![\w-])([\w-]+(?==)|\w+-[\w-]+)(?:=|: +)(?=('[^']+'|"[^"]+"|[^\s&;'"]+))"""
)
_SHORTEST_SCRUBBED = 4  # Anything shorter occurs in every message.

_known: set[str] = set()  # The secrets that this process has met, in each form that may be printed.


def is_secret(name: str, value: object) -> bool:
    """Whether the whole value of an option of this name is one."""
    words = re.sub(r"(?<=[a-z])(?=[A-Z])|[-. ]", "_", name).lower()
    if _PASSWORD_NAME.search(words):
        is_count = words.endswith("_pass") and isinstance(value, int) and value < 1000
        return not (is_count or _ORDINARY_PASS.search(words))
    if not isinstance(value, str):
        return False
    if _SECRET_NAME.search(words):
        return True
    if not words.endswith(("token", "key")):
        return False
    is_token = words.endswith("token") and not _SPECIAL_TOKEN.fullmatch(value)
    is_no_name = is_token or len(_SWITCH.findall(value)) >= 4
    return bool(_RANDOM.search(value) or (is_no_name and _LONG_WORD.fullmatch(value)))


def hidden(value: Any, keys: Sequence[Any] = ()) -> Any:
    """A copy of the setting at `keys`, with a reference in the place of each secret.

    From now on, `scrubbed` knows those secrets.
    """
    if isinstance(value, dict):
        return {key: hidden(each, (*keys, key)) for key, each in value.items()}
    if isinstance(value, list):
        return [hidden(each, (*keys, index)) for index, each in enumerate(value)]
    if type(value) not in (str, int) or value == "":
        return value
    text, variable = str(value), re.sub(r"[^A-Z0-9]", "_", "_".join(map(str, keys)).upper())
    pieces: list[str] = []
    done = 0
    is_all_secret = any(is_secret(str(key), value) for key in keys)
    spans = [(0, len(text))] if is_all_secret else _secret_spans(text)
    for start, end in sorted(spans, key=lambda span: (span[0], -span[1])):
        secret = text[start:end]
        if start < done or re.search(rf"{REFERENCE.pattern}['\"]?$", secret):
            continue
        _remember(secret)
        number = f"_{len(pieces) + 1}" if pieces else ""
        pieces.append(f"{text[done:start]}${{env:DPAR_{variable}{number}}}")
        done = end
    return "".join(pieces) + text[done:] if pieces else value


def _secret_spans(text: str) -> Iterator[tuple[int, int]]:
    for pattern in _SECRET_PARTS:
        yield from (match.span(1) for match in pattern.finditer(text))
    yield from (match.span(2) for match in _ASSIGNMENT.finditer(text) if is_secret(*match.groups()))


def revealed(value: Any) -> Any:
    """A copy of an option with its references filled in. KeyError names an unset variable."""
    if isinstance(value, dict):
        return {key: revealed(each) for key, each in value.items()}
    if isinstance(value, list):
        return [revealed(each) for each in value]
    if not isinstance(value, str):
        return value
    return REFERENCE.sub(lambda match: _remember(os.environ[match[1]]), value)


def scrubbed(text: str) -> str:
    """A message without the secrets that `hidden` and `revealed` have met."""
    for secret in sorted(_known, key=len, reverse=True):
        text = text.replace(secret, "***")
    return text


def _remember(secret: str) -> str:
    # A library may print only the password of user:password, or only a query's signature.
    parts = re.findall(r"(?i)(?:^[^:]*:|^bearer |\bsig(?:nature)?=)([^&]+)", secret)
    for text in (secret, *parts):
        forms = text, unquote(text), repr(text)[1:-1], json.dumps(text, ensure_ascii=False)[1:-1]
        _known.update(each for each in forms if len(each) >= _SHORTEST_SCRUBBED)
    return secret
