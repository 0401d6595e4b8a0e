"""The live file of a rank: one JSON record per line, which docs/trace-format.md describes.

A zip cannot grow, and writing one takes time in proportion to the whole run. A line can be appended, and a
kill in the middle of one spoils no other.
"""

import base64
import json
import pickle
import socket
import sys
import time
from dataclasses import asdict
from pathlib import Path
from typing import Any

import numpy as np
import psutil

from zmoe_lab.tables import archive, limits
from zmoe_lab.tables.data import RunInfo, TraceData, parse_info
from zmoe_lab.tables.limits import TraceError
from zmoe_lab.tables.schema import SCHEMA
from zmoe_lab.tracing.assembly.builder import RankLog, merge
from zmoe_lab.tracing.assembly.chunk import Chunk, Row, StepRows

LONGEST_SILENCE_S = 15  # a rank that lives says where it is at least this often
COLLECTIVE_ENDED = b'{"collective_ended":true}\n'
_STILL_RUNNING = "The job was still running when this trace was read."
_CUT_SHORT = "Saving failed during the run, as on a full disk, so the trace lacks the later steps."


def _plain(value: Any) -> Any:
    if isinstance(value, np.ndarray) and value.ndim == 1 and value.dtype.kind in "biuf":
        return {"dtype": value.dtype.str, "base64": base64.b64encode(value.tobytes()).decode()}
    return value.tolist()


_encode = json.JSONEncoder(default=_plain, separators=(",", ":"), check_circular=False).encode


def _line(**record: Any) -> bytes:
    return (_encode(record) + "\n").encode()


def header() -> bytes:
    process = psutil.Process()
    return _line(
        cut_short=0, format=archive.FORMAT, version=archive.VERSION, host=socket.gethostname(),
        pid=process.pid, started=process.create_time(),
    )  # fmt: skip


def mark_cut_short(file: Path) -> None:
    """Say that the file ends early, though its rank went on. Changing one byte works on a full disk too."""
    with file.open("r+b") as stream:
        stream.seek(len('{"cut_short":'))
        stream.write(b"1")


def step(chunk: Chunk) -> bytes:
    summary, detail = (pickle.loads(rows) if rows else None for rows in (chunk.summary, chunk.detail))
    return _line(step=chunk.step, info=chunk.info and asdict(chunk.info), summary=summary, detail=detail)


def move(place: Row, rows: list[tuple[str, int, Row]]) -> bytes:
    """Where the rank is, and the unfinished step's new or changed rows, by table and row number."""
    return _line(place=place, rows=rows, time=time.time())


class LiveReader:
    """Reads the live files of one trace, which share one allowance of memory."""

    def __init__(self) -> None:
        self._spent = 0

    def read(self, file: Path) -> TraceData:
        try:
            return self._replay(file)
        except (TraceError, MemoryError):
            raise
        except OSError as error:
            raise TraceError(f"{file} cannot be opened: {error.strerror}.") from error
        except Exception as error:  # JSON, NumPy, pandas and pydantic each have errors of their own
            raise TraceError(
                f"{file} is damaged ({error!r}). Copy it again, or move it away to open the rest."
            ) from error

    def _replay(self, file: Path) -> TraceData:
        log, ended = RankLog(), False
        last: dict[str, Any] = {"place": {}, "time": 0.0}
        unfinished: dict[tuple[str, int], Row] = {}
        with file.open("rb") as stream:
            writer = json.loads(stream.readline(limits.MAX_VALUE_BYTES))
            archive.check_format(writer, file)
            # Ask first. A rank that ends well while its file is read must not seem to have been killed.
            lives = _lives(writer)
            for line in stream:
                if not line.endswith(b"\n"):  # the rank was killed in mid-line, or is writing it now
                    break
                self._spend(len(line), file)
                record = json.loads(line)
                if "step" in record:
                    log.add(self._chunk(record, log.info, file))
                    unfinished, ended = {}, "endings" in record["summary"][0]
                elif "collective_ended" in record and "how" not in last["place"]:
                    last["place"]["collective"] = ""
                elif "place" in record:
                    last = last if "how" in last["place"] else record
                    unfinished |= {(table, number): row for table, number, row in record["rows"]}
        if not ended and writer["cut_short"]:
            log.info.notes.append(_CUT_SHORT)
        elif not ended:
            rows = StepRows()
            for (table, _), row in unfinished.items():
                rows.add(table, **_known(table, row))
            ending = _ending(last, lives)
            rows.add("endings", **_known("endings", ending))
            log.end(rows)
            log.info.notes += [_STILL_RUNNING] * (ending["how"] == "running")
        return merge([log])

    def _chunk(self, record: dict[str, Any], info: RunInfo, file: Path) -> Chunk:
        if record["info"]:
            info = parse_info(record["info"])
            limits.check_ranks(info.ranks, info.world_size, file)
        (rank,) = info.ranks
        summary = self._rows(record["summary"], file).pack(summary=True)
        detail = self._rows(record["detail"], file).pack(summary=False) if record["detail"] else b""
        return Chunk(rank, int(record["step"]), info, info.run_id, sys.maxsize, summary, detail)

    def _rows(self, tables: list[dict[str, list[Row]]], file: Path) -> StepRows:
        rows, (singles, blocks) = StepRows(), tables
        for table in singles.keys() & SCHEMA.keys():
            self._spend(len(singles[table]) * 8 * len(SCHEMA[table]), file)
            rows.single[table] = [_known(table, row) for row in singles[table]]
        for table in blocks.keys() & SCHEMA.keys():
            for block in blocks[table]:
                columns = {name: _column(value) for name, value in _known(table, block).items()}
                self._spend(max(map(np.size, columns.values())) * 8 * len(SCHEMA[table]), file)
                rows.extend(table, **columns)
        return rows

    def _spend(self, nbytes: int, file: Path) -> None:
        self._spent += nbytes
        limits.check_size(self._spent, limits.MAX_UNPACKED_BYTES, f"With {file}, the trace unpacks to")


def _known(table: str, row: Row) -> Row:
    return {column: value for column, value in row.items() if column in SCHEMA.get(table, ())}


def _column(value: Any) -> Any:
    if isinstance(value, dict):
        return np.frombuffer(base64.b64decode(value["base64"]), value["dtype"])
    return np.array(value) if isinstance(value, list) else value


def _lives(writer: dict[str, Any]) -> bool | None:
    """Whether the process that wrote the file is still there. None if it is on another host."""
    if writer["host"] != socket.gethostname():
        return None
    try:
        process = psutil.Process(writer["pid"])
        same = abs(process.create_time() - writer["started"]) < 2  # process ids are used again
        return bool(same and process.status() != psutil.STATUS_ZOMBIE)
    except psutil.Error:
        return False


def _ending(last: dict[str, Any], lives: bool | None) -> Row:
    """The `endings` row of a rank that wrote none, from the last record of its place."""
    place, silence = last["place"], max(0.0, time.time() - last["time"])
    if "how" in place:  # it had time to note a SIGTERM
        return dict(place)
    if lives or (lives is None and silence < 4 * LONGEST_SILENCE_S):
        return {**place, "how": "running", "waited_s": place.get("waited_s", 0.0) + (silence if lives else 0)}
    return {**place, "how": "killed"}
