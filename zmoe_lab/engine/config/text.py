"""From a file to a dict: JSON, with comments, trailing commas and a byte-order mark allowed.

It does not use hjson, which reads a placeholder such as BATCH as a string and lets a repeated key pass.
"""

import json
import os
import re
from typing import Any

from zmoe_lab import atomic
from zmoe_lab.engine.config.errors import ConfigError

# Real configs have a few kilobytes, under a hundred keys and five levels.
MAX_BYTES = 1 << 20
MAX_KEYS = 2000
MAX_DEPTH = 32

# Each pattern matches strings first, so that a "//" or a bracket inside one is left alone. None of them
# backtracks, so the time stays linear whatever the file holds. A Markdown fence counts as a comment.
_STRING = r'"(?:\\.|[^"\\\n])*+"?'
_COMMENTS = re.compile(rf"{_STRING}|(?P<blank>(?://|#|```)[^\n]*|/\*.*?\*/)|/\*.*", re.DOTALL)
_TRAILING_COMMAS = re.compile(rf"{_STRING}|[\[{{]\s*+,|(?P<blank>,(?=\s*+[}}\]]))")
_KEYS_AND_BRACKETS = re.compile(rf"(?P<key>{_STRING})(?=\s*+:)|{_STRING}|[\[\]{{}}]")


def load(path: str | os.PathLike[str]) -> dict[str, Any]:
    try:
        with atomic.expand(path).open("rb") as file:
            data = file.read(MAX_BYTES + 1)
    except OSError as error:
        raise ConfigError(f"Cannot read the config {path}: {error.strerror}") from error
    if len(data) > MAX_BYTES:
        raise ConfigError(f"{path} is over {MAX_BYTES:,} bytes, the limit for a config")
    # Bytes of another encoding can only be in comments and paths, neither of which affects training.
    return parse(data.decode(json.detect_encoding(data), errors="replace"), str(path))


def parse(text: str, source: str) -> dict[str, Any]:
    if len(text) > MAX_BYTES:
        raise ConfigError(f"{source} is over {MAX_BYTES:,} characters, the limit for a config")
    # Text pasted from a web page brings no-break spaces.
    text = re.sub(r"\r\n?", "\n", text.removeprefix("\ufeff").replace("\xa0", " "))
    plain = _TRAILING_COMMAS.sub(_blank, _COMMENTS.sub(_blank, text))
    if not plain.strip():
        raise ConfigError(f"{source} is empty; the smallest config is {{}}")
    try:
        _check_structure(plain)
        config = json.loads(plain)
    except json.JSONDecodeError as error:
        raise ConfigError(_error_message(error, text, source)) from None
    except ValueError:  # Python's own limit on an integer's digits
        raise ConfigError(f"{source} holds a number with thousands of digits") from None
    if not isinstance(config, dict):
        raise ConfigError(f"{source} must hold one JSON object, {{...}}, not a {type(config).__name__}")
    return config


def is_comment(key: str) -> bool:
    """Whether a key is of the kind that people add because JSON has no comments."""
    return key.startswith(("_", "//", "#", "$")) or key.lower() in ("comment", "comments", "description")


def _blank(match: re.Match[str]) -> str:
    """Replaces a comment or a comma with spaces, so that errors still give the right line and column."""
    return re.sub(r"[^\n]", " ", match[0]) if match["blank"] else match[0]


def _check_structure(text: str) -> None:
    """Refuses a repeated key, of which `json` would silently keep the last, and input past the limits."""
    open_brackets: list[set[str]] = []  # the keys seen so far inside each
    keys = 0
    for token in _KEYS_AND_BRACKETS.finditer(text):
        problem = None
        if token[0] in ("{", "["):
            open_brackets.append(set())
            if len(open_brackets) > MAX_DEPTH:
                problem = f"Nested more than {MAX_DEPTH} levels deep, the limit for a config"
        elif token[0] in ("}", "]"):
            del open_brackets[-1:]
        elif token["key"] and open_brackets:
            try:
                key = json.loads(token["key"])
            except json.JSONDecodeError:
                continue  # `json.loads` reports it later, with its position in the whole text
            keys += 1
            if key in open_brackets[-1] and not is_comment(key):
                problem = f'The key "{key}" appears twice; keep one'
            elif keys > MAX_KEYS:
                problem = f"More than {MAX_KEYS} keys, the limit for a config"
            open_brackets[-1].add(key)
        if problem:
            raise json.JSONDecodeError(problem, text, token.start())


def _error_message(error: json.JSONDecodeError, text: str, source: str) -> str:
    message, rest = error.msg.removesuffix(" at"), text[error.pos :]
    if not error.doc.lstrip().startswith("{"):
        message += (
            ' (a config must be one JSON object, which starts with "{". Convert YAML or any other format '
            "to JSON, or load it yourself and pass the dict)"
        )
    elif message == "Expecting ',' delimiter" and rest.startswith('"'):
        message += " (is a comma missing after the previous value?)"
    elif rest.startswith(("True", "False", "None", "'", "“")) or "property name" in message:
        message += ' (JSON has true, false, null and straight "double quotes")'
    elif message == "Expecting value" and (word := re.match(r"[A-Za-z_$]\w{0,60}", rest)):
        message += f" ({word[0]} is neither a number nor in quotes; is it a placeholder to fill in?)"
    start = max(0, error.colno - 60)
    line = text.split("\n")[error.lineno - 1][start : start + 100]
    line = "".join(character if character.isprintable() else " " for character in line)
    caret = " " * (error.colno - 1 - start) + "^"
    return f"{source}, line {error.lineno}, column {error.colno}: {message}\n  {line}\n  {caret}"
