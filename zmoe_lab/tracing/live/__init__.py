"""Leave a trace behind however the process ends, even if it is killed or stuck in a collective.

- `place` follows where the rank is, and `stacks` finds the user's own line there.
- `writer` appends each step and each move to the rank's live file, and `records` has that file's format.
- `sigterm` lets a recording be saved before SIGTERM ends the process.
"""
