"""The files of a checkpoint: finding them without leaving their folder, and committing a save."""

import hashlib
import os
import re
import stat
from pathlib import Path
from typing import Any

from zmoe_lab import atomic
from zmoe_lab.engine.checkpoint import manifest
from zmoe_lab.engine.checkpoint.manifest import CheckpointError, Manifest

LATEST = "latest"
_LONGEST_TAG = 255


def of_tag(root: Path, tag: str) -> Path:
    if tag in ("", ".", "..", LATEST) or tag != tag.strip() or re.search(r"[/\\\0]", tag) or Path(tag).drive:
        raise CheckpointError(f"{tag!r} cannot be a tag: it must be a plain folder name, such as 'step100'.")
    return inside(root, tag)


def find(root: Path, tag: str | None) -> Path | None:
    """The folder of `tag`, or else of the latest checkpoint if there is one. `root` may be that folder."""
    if root.is_file():
        raise CheckpointError(f"{root} is a file. Name the folder that save_checkpoint was given.")
    if tag is not None:
        return of_tag(root, tag)
    if os.path.lexists(root / LATEST):
        return of_tag(root, os.fsdecode(_read(root, LATEST, _LONGEST_TAG + 2)).strip())
    return root if os.path.lexists(root / manifest.NAME) else None


def inside(folder: Path, name: str) -> Path:
    path = folder / name
    if not Path(os.path.realpath(path)).is_relative_to(os.path.realpath(folder)):
        raise CheckpointError(f"{path} is a link that leads out of its folder, so it was not opened.")
    return path


def regular_file(folder: Path, name: str) -> Path:
    file = inside(folder, name)
    try:
        mode = file.stat().st_mode
    except FileNotFoundError:
        raise CheckpointError(f"{file} is missing.") from None
    except OSError as error:
        raise CheckpointError(f"{file} cannot be opened: {error.strerror}.") from None
    if not stat.S_ISREG(mode):  # a pipe would block the reader for ever
        raise CheckpointError(f"{file} is not a regular file.")
    return file


def read_manifest(folder: Path) -> Manifest:
    if not (folder / manifest.NAME).exists() and any(folder.glob("*_states.pt")):
        raise CheckpointError(
            f"{folder} is a DeepSpeed checkpoint, which is pickled and is not read. Convert it with its "
            "zero_to_fp32.py, and pass the result to load_state_dict."
        )
    return manifest.from_text(_read(folder, manifest.NAME, manifest.MAX_JSON_BYTES), folder / manifest.NAME)


def describe(file: Path) -> dict[str, Any]:
    """The file's entry in the manifest."""
    with file.open("rb") as stream:
        return {"size": file.stat().st_size, "sha256": hashlib.file_digest(stream, "sha256").hexdigest()}


def commit(folder: Path, content: dict[str, Any], latest: bool) -> None:
    """Make the written shards the checkpoint. After a kill, either the old or the new one is complete."""
    for rank, entry in enumerate(content["files"]):
        file = folder / manifest.file_name(content["shards"], rank)
        if not file.is_file() or file.stat().st_size != entry["size"]:
            raise CheckpointError(f"Rank 0 cannot see {file}. All hosts must save into one shared folder.")
    text = manifest.to_text(content).encode()
    if len(text) > manifest.MAX_JSON_BYTES:
        raise _too_large(folder / manifest.NAME, manifest.MAX_JSON_BYTES)
    with atomic.replacing(folder / manifest.NAME, follow_links=False) as draft:
        draft.write_bytes(text)
    if latest:
        with atomic.replacing(folder.parent / LATEST, follow_links=False) as draft:
            draft.write_bytes(os.fsencode(folder.name))


def _read(folder: Path, name: str, limit: int) -> bytes:
    file = regular_file(folder, name)
    if file.stat().st_size > limit:
        raise _too_large(file, limit)
    return file.read_bytes()


def _too_large(file: Path, limit: int) -> CheckpointError:
    return CheckpointError(f"{file} is larger than the limit of {limit:,} bytes.")
