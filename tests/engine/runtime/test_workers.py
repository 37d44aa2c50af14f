import subprocess
import sys

import psutil

SCRIPT = """
import os, sys, pathlib
from eorlab.runtime.cluster import map_tasks
from neighbour import FACTOR

def run_task(item):
    import neighbour
    if not (marker := pathlib.Path("killed")).exists():
        marker.touch()
        os._exit(1)
    return neighbour.FACTOR * item, os.getpid()

print("started")
main_module, environment = sys.modules["__main__"], dict(os.environ)
[(_, (value, pid))] = map_tasks(run_task, [2], bytes_per_task=0, scheduler=None, workers=1)
print(value, pid, sys.modules["__main__"] is main_module and environment == dict(os.environ))
"""


def test_unguarded_script_runs_once_and_dead_worker_is_replaced(tmp_path):
    (tmp_path / "neighbour.py").write_text("FACTOR = 21")
    (tmp_path / "script.py").write_text(SCRIPT)
    result = subprocess.run([sys.executable, "script.py"], cwd=tmp_path, capture_output=True, text=True)
    first_line, value, pid, is_unchanged = result.stdout.split()
    assert (first_line, value, is_unchanged, result.stderr) == ("started", "42", "True", "")
    assert not psutil.pid_exists(int(pid))
