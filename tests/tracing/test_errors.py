"""An error's text names the first error of its chain."""

import pytest

from zmoe_lab.tracing.errors import error_text


def fail_in_teardown():
    try:
        try:
            raise KeyError("first")
        finally:
            raise OSError("second")
    finally:
        raise ValueError("x" * 5000)


def test_the_first_error_and_its_line_survive_a_long_last_one():
    with pytest.raises(ValueError, match="xxx") as caught:
        fail_in_teardown()
    text, line = error_text(caught.value), fail_in_teardown.__code__.co_firstlineno + 3
    assert text.startswith("ValueError: xxx")
    assert text.endswith(f"The first error, at {__file__}:{line}, was KeyError: 'first'")


@pytest.mark.parametrize("cause", [None, KeyError("first")])
def test_an_error_that_was_raised_from_another_stands_alone(cause):
    error = ValueError("explained")
    error.__context__, error.__cause__ = KeyError("first"), cause
    assert error_text(error) == "ValueError: explained"
