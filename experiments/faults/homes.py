"""Fresh processes whose home folder is read-only, missing or unknown, or whose run folder is read-only."""

import os
import subprocess
import sys
from pathlib import Path

from experiments.faults.trials import contents, note, remove_run, training, unbroken_run

STRANGER = 54321  # root ignores modes, so it acts as this user, whom the system does not know


def run():
    unbroken = unbroken_run(training("table"))
    Path("read-only").mkdir(0o555)
    Path().chmod(0o777)
    user = {"user": STRANGER, "group": STRANGER, "extra_groups": []} if os.getuid() == 0 else {}
    plain = {name: value for name, value in os.environ.items() if name != "HOME" and not name.startswith("XDG_")}
    plain["PYTHONPATH"] = os.pathsep.join(map(os.path.abspath, filter(None, sys.path)))
    commands = [training("table"), ["gradcheck", "table.yaml"], ["predict", "run", "table.csv"]]
    for kind, home in {"read-only": "read-only", "missing": "read-only/missing", "unset": None}.items():
        environment = plain | ({"HOME": os.path.abspath(home)} if home else {})
        for arguments in [*commands, ["export", "run", "-o", f"{kind}.h5"]]:
            command = [sys.executable, "-m", "runner", *arguments]
            done = subprocess.run(command, env=environment, capture_output=True, text=True, **user)
            is_right = done.returncode == 0 and contents() == unbroken and not Path("~").exists()
            note(f"worked with a home that is {kind}", is_right, done.stderr)
        remove_run()
    for out in ("read-only", "read-only/run"):
        command = [sys.executable, "-m", "runner", *training("table", "--out", out)]
        done = subprocess.run(command, env=plain, capture_output=True, text=True, **user)
        is_right = (done.returncode, done.stderr) == (2, f"error: cannot write {out}: Permission denied\n")
        note("refused a folder that cannot be written", is_right, done.stderr)
