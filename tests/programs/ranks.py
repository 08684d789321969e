"""Start ``count`` processes that each run the named checks of a module, and say how they ended.

ranks.py MODULE COUNT FOLDER CHECK...
"""

import importlib
import json
import os
import subprocess
import sys
from pathlib import Path

module, count, folder, *checks = sys.argv[1:]
if "RANK" not in os.environ:
    settings = {
        "WORLD_SIZE": count,
        "OMP_NUM_THREADS": "1",
        "GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo",
    }
    ranks = [
        subprocess.Popen(
            [sys.executable, *sys.argv], env={**os.environ, **settings, "RANK": str(rank)}
        )
        for rank in range(int(count))
    ]
    print(json.dumps([rank.wait() for rank in ranks]))
else:
    worker = importlib.import_module(module)
    worker.start(Path(folder))
    for check in checks:
        getattr(worker, check)(Path(folder))
        Path(folder, f"{check}-{os.environ['RANK']}.passed").touch()
    worker.finish()
