"""One trace in one file: a zip of `manifest.json` and a Parquet file per table.

Zip does the compressing and keeps a CRC-32 of each member. Parquet's own compression stays off, so
that the reader knows what a file will cost before it unpacks it.
"""

import json
import zipfile
from dataclasses import asdict
from pathlib import Path
from typing import Any, BinaryIO

import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from zmoe_lab.tables import limits
from zmoe_lab.tables.data import TraceData, parse_info
from zmoe_lab.tables.limits import TraceError
from zmoe_lab.tables.schema import BOOL, FLOAT, INT, SCHEMA, TEXT

FORMAT = "zmoe_lab trace"
VERSION = 1  # a new table, column or field needs no new version: readers skip what they do not know
MANIFEST = "manifest.json"

_ARROW = {INT: pa.int64(), FLOAT: pa.float64(), TEXT: pa.string(), BOOL: pa.bool_()}
_MAX_DIRECTORY_BYTES = 2**20  # zip's list of members, which `zipfile` reads whole


def write(trace: TraceData, stream: BinaryIO) -> None:
    filled = [name for name in SCHEMA if len(trace.tables[name])]
    manifest = {"format": FORMAT, "version": VERSION, "tables": filled, "info": asdict(trace.info)}
    # `item` turns a NumPy scalar into the plain number.
    text = json.dumps(manifest, indent=1, default=lambda scalar: scalar.item())
    with zipfile.ZipFile(stream, "w", zipfile.ZIP_DEFLATED, compresslevel=1) as archive:
        archive.writestr(MANIFEST, text)
        for name in filled:
            schema = pa.schema({column: _ARROW[kind] for column, kind in SCHEMA[name].items()})
            # With one thread this also works while Python shuts down, when no thread pool can start.
            table = pa.Table.from_pandas(trace.tables[name], schema, preserve_index=False, nthreads=1)
            with archive.open(f"{name}.parquet", "w", force_zip64=True) as member:
                pq.write_table(table, member, compression="none", store_schema=False)


class ArchiveReader:
    """Reads the files of one trace, which share one allowance of memory."""

    def __init__(self) -> None:
        self._spent = 0

    def read(self, file: Path) -> TraceData:
        try:
            _check_directory(file)
            with zipfile.ZipFile(file) as archive:
                manifest = _read_manifest(archive, file)
                info = parse_info(manifest["info"])
                limits.check_ranks(info.ranks, info.world_size, file)
                names = [name for name in SCHEMA if name in manifest["tables"]]
                return TraceData(info, {name: self._read_table(archive, name, file) for name in names})
        except (TraceError, MemoryError):
            raise
        except PermissionError as error:
            raise TraceError(f"{file} cannot be opened: {error.strerror}.") from error
        except Exception as error:  # zip, zlib, JSON, Arrow and pydantic each have errors of their own
            raise TraceError(
                f"{file} is damaged or truncated ({error}). Copy it again, or move it away to open the rest."
            ) from error

    def _spend(self, nbytes: int, file: Path) -> None:
        self._spent += nbytes
        limits.check_size(self._spent, limits.MAX_UNPACKED_BYTES, f"With {file}, the trace unpacks to")

    def _read_table(self, archive: zipfile.ZipFile, name: str, file: Path) -> pd.DataFrame:
        member = archive.getinfo(f"{name}.parquet")
        self._spend(member.file_size, file)
        data = pa.BufferReader(_unpack(archive, member))
        metadata = pq.read_metadata(data)
        groups = [metadata.row_group(index) for index in range(metadata.num_row_groups)]
        chunks = [group.column(index) for group in groups for index in range(group.num_columns)]
        if any(chunk.compression != "UNCOMPRESSED" for chunk in chunks):
            raise ValueError(f"table {name} is compressed twice")
        # Parquet stores a run of equal values in a few bytes, so a small file can claim any row count.
        rows = max([sum(abs(group.num_rows) for group in groups), *(chunk.num_values for chunk in chunks)])
        self._spend(rows * 8 * len(SCHEMA[name]), file)

        stored = metadata.schema.to_arrow_schema()
        kinds = {column: kind for column, kind in SCHEMA[name].items() if column in stored.names}
        for column, kind in kinds.items():
            if stored.field(column).type != _ARROW[kind]:
                raise ValueError(f"column {column} of table {name} is not {kind}")
        texts = [column for column, kind in kinds.items() if kind == TEXT]
        # Use no threads: under a memory cap one may fail to start, which would look like a damaged file.
        parquet = pq.ParquetFile(data, metadata=metadata, read_dictionary=texts, pre_buffer=False)
        table = parquet.read(list(kinds), use_threads=False)
        # Parquet also stores a repeated text once. Count its full size before expanding it.
        for column in texts:
            for chunk in table[column].chunks:
                self._spend(pc.sum(pc.binary_length(chunk.dictionary).take(chunk.indices)).as_py() or 0, file)
        table = table.cast(pa.schema({column: _ARROW[kind] for column, kind in kinds.items()}))
        table.validate(full=True)
        return table.to_pandas(ignore_metadata=True, use_threads=False).fillna(dict.fromkeys(texts, ""))


def _check_directory(file: Path) -> None:
    with file.open("rb") as stream:
        stream.seek(max(0, file.stat().st_size - 22))
        end = stream.read()
    if not end.startswith(b"PK\x05\x06"):
        raise ValueError("it does not end as a zip file does")
    if int.from_bytes(end[12:16], "little") > _MAX_DIRECTORY_BYTES:
        raise ValueError("it lists far more members than a trace has")


def _unpack(archive: zipfile.ZipFile, member: zipfile.ZipInfo) -> bytes:
    if member.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED):
        raise ValueError(f"{member.filename} uses an unknown compression")
    with archive.open(member) as stream:
        return stream.read(member.file_size + 1)  # with no size, `read` would inflate past the declared one


def _read_manifest(archive: zipfile.ZipFile, file: Path) -> dict[str, Any]:
    if MANIFEST not in archive.namelist():
        raise TraceError(f"{file} is not a zmoe_lab trace: it has no {MANIFEST}.")
    member = archive.getinfo(MANIFEST)
    limits.check_size(member.file_size, limits.MAX_VALUE_BYTES, f"The manifest of {file} is")
    text = _unpack(archive, member).decode()
    limits.check_nesting(text, file)
    manifest = json.loads(text)
    check_format(manifest, file)
    return manifest


def check_format(manifest: Any, file: Path) -> None:
    if not isinstance(manifest, dict) or manifest.get("format") != FORMAT:
        raise TraceError(f"{file} is not a zmoe_lab trace.")
    if manifest["version"] > VERSION:
        raise TraceError(
            f"{file} has trace format {manifest['version']}, and this zmoe_lab reads up to format {VERSION}. "
            "Upgrade zmoe_lab to open it."
        )
