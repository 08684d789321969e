"""Kill a saving process at each of its file operations in turn, and say what then loads."""

import itertools
import json
import os
import signal
import sys
from pathlib import Path

import numpy as np
from busy_tables import advance, busy_table
from rig import contents

import gradpipe as gp
from gradpipe.saving import places
from gradpipe.saving.format import chunks

chunks.CHUNK_BYTES = 1024


def die_at(point):
    operations, write = itertools.count(), places.write_file

    def maybe_die(event="open", arguments=()):
        if event in ("open", "os.rename", "os.remove") and next(operations) == point:
            os.kill(os.getpid(), signal.SIGKILL)

    def torn_write(path, data):
        path.write_bytes(data[0][: len(data[0]) // 2])
        path.unlink()  # A kill here leaves half a file.
        write(path, data)

    places.write_file = torn_write
    sys.addaudithook(maybe_die)


outcomes = {"full": [], "incremental": []}
for kind, results in outcomes.items():
    for point in itertools.count():
        folder, table = Path(sys.argv[1], kind), busy_table()
        table.save(folder)  # Also over the remains of the last kill.
        states = {"old": contents(table)}
        advance(table)
        states["new"] = contents(table)
        if (child := os.fork()) == 0:
            die_at(point)
            table.save(folder, incremental=kind == "incremental")
            os._exit(0)
        code = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
        found = contents(gp.Table.load(folder))
        (state,) = (n for n, s in states.items() if all(np.array_equal(s[k], found[k]) for k in s))
        results.append((code, state))
        if code != -signal.SIGKILL:
            break
print(json.dumps(outcomes))
