"""Put an error into words. If a teardown raised it, the error that began the trouble is named too."""

import traceback

from zmoe_lab.device.observer import is_engine, is_library

_MOST_CHARACTERS = 2000


def error_text(error: BaseException) -> str:
    """For the `endings` table."""
    earlier = earlier_error(error)[: _MOST_CHARACTERS // 2]
    text = _named(error)[: _MOST_CHARACTERS - len(earlier)]
    return f"{text}\n{earlier}" if earlier else text


def earlier_error(error: BaseException) -> str:
    """A sentence on the first error of the chain that led to this one, or "" if there is none.

    `raise ... from` ends the chain, since its author has already said what the earlier error means.
    """
    chain = [error]
    while not chain[-1].__suppress_context__ and isinstance(earlier := chain[-1].__context__, Exception):
        if any(earlier is one for one in chain):
            break
        chain.append(earlier)
    if (first := chain[-1]) is error:
        return ""
    sites = [f"{frame.f_code.co_filename}:{line}" for frame, line in traceback.walk_tb(first.__traceback__)]
    own = [site for site in sites if not (is_library(site) or is_engine(site))]
    where = f", at {(own or sites)[-1]}," if sites else ""
    return f"It was raised while another error was handled. The first error{where} was {_named(first)}"


def _named(error: BaseException) -> str:
    return f"{type(error).__name__}: {error}"
