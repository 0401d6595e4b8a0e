"""From the probes' rows to the tables of a `Trace`.

- `chunk` holds the rows of one step on one rank, and packs them into bytes.
- `outbox` hands each chunk to the process that launched the rank.
- `builder` keeps the chunks within a memory budget, and merges those of all ranks into tables.
"""
