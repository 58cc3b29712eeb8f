"""Starting a command twice, as the two workers of a local cluster."""

import contextlib
import json
import os
import pathlib
import socket
import subprocess
import sys


@contextlib.contextmanager
def workers(*arguments, **options):
    with socket.socket() as first, socket.socket() as second:
        for each in (first, second):
            each.bind(("127.0.0.1", 0))
        cluster = {"worker": [f"localhost:{each.getsockname()[1]}" for each in (first, second)]}
    tasks = ({"cluster": cluster, "task": {"type": "worker", "index": index}} for index in range(2))
    processes = [
        subprocess.Popen(
            [sys.executable, *arguments],
            env=os.environ | {"TF_CONFIG": json.dumps(task)},
            cwd=pathlib.Path(__file__).parents[2],
            **options,
        )
        for task in tasks
    ]
    try:
        yield processes
    finally:
        for process in processes:
            process.kill()
            process.wait()
