"""The real GPU profiles, which are not part of the repository."""

from pathlib import Path

import pytest

FOLDER = Path(__file__).parents[3] / "shared" / "data" / "traces"
FILES = sorted(str(file.relative_to(FOLDER)) for file in FOLDER.rglob("*.gz"))
needed = pytest.mark.skipif(not FILES, reason=f"no GPU profiles in {FOLDER}")
