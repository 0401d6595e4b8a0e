"""Escape the names that the profiler wrote into its JSON as they were, with their quotes and backslashes.

A general JSON repairer would have to guess where such a name ends. Here the profiler's layout tells.
"""

import json
import re

_VALID = r'(?:[^"\\]|\\["\\/bfnrt]|\\u[0-9a-fA-F]{4})*+'
_KEY = r'"[\w ]{1,40}": ?'


def _strings(opening: str, ending: str, character: str) -> re.Pattern[str]:
    """Matches the strings between these two. Group 2 is the content of one that is not valid."""
    return re.compile(rf'({opening}")(?:{_VALID}"(?={ending})|({character}{{1,4096}}?)"(?={ending}))')


# Neither kind of match may run on into the next of its kind, which keeps the time linear.
_EVENT_NAME = _strings(r'"cat": ?"\w*",\s*"name": ?', r',\s*"pid":', r'(?:(?!"cat":)[\s\S])')
_OTHER_TEXT = _strings(_KEY, rf",\s*{_KEY}|[ \t\r,]*\n|\s*[,}}]|\s*\Z", rf'(?:(?!, ?{_KEY}|{_KEY}").)')


def escape_names(text: str) -> tuple[str, int]:
    """`text` with its invalid strings made valid, and how many there were."""
    changed = 0

    def escape(match: re.Match[str]) -> str:
        nonlocal changed
        changed += match[2] is not None
        return match[0] if match[2] is None else match[1][:-1] + json.dumps(match[2])

    for pattern in (_EVENT_NAME, _OTHER_TEXT):
        text = pattern.sub(escape, text)
    return text, changed
