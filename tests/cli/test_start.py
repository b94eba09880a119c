import os
import shutil
import subprocess
import sys

import pgcidl


def test_inspect_does_not_load_pytorch(cohort):
    code = "import sys, pgcidl; pgcidl.inspect(sys.argv[1]); print('torch' in sys.modules)"
    found = subprocess.check_output([sys.executable, "-c", code, cohort.test_slides[0]], text=True)
    assert found.strip() == "False"


def test_evaluate_does_not_load_pytorch(trained, cohort, tmp_path):
    code = "import sys, pgcidl; pgcidl.evaluate(*sys.argv[1:]); print('torch' in sys.modules)"
    command = [sys.executable, "-c", code, shutil.copytree(trained, tmp_path / "a"), cohort.labels]
    assert subprocess.check_output(command, text=True).strip() == "False"


def test_the_quick_exit_keeps_the_status_the_output_and_the_exit_handlers():
    code = """
import atexit, sys
from pgcidl.cli import app

def main():
    atexit.register(print, "cleaned up")
    print("result")
    sys.exit(3)

app.main = main
app.command_line()
"""
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert (done.returncode, done.stdout) == (3, "result\ncleaned up\n")


def test_feature_files_need_no_timm_and_idle_threads_sleep(cohort, tmp_path):
    pgcidl.extract(cohort.slides, tmp_path / "bags", encoder="tiny", device="cpu")
    code = """
import os, sys, pgcidl
print(os.environ["OMP_WAIT_POLICY"], "torch" in sys.modules)
pgcidl.train("bags", sys.argv[1], "run", epochs=1, device="cpu", workers=1)
pgcidl.predict("run", "bags/s17.h5", "out", device="cpu")
print("timm" in sys.modules, "scipy.stats" in sys.modules)
"""
    plain = {name: value for name, value in os.environ.items() if name != "OMP_WAIT_POLICY"}
    command = [sys.executable, "-c", code, cohort.labels]
    found = subprocess.check_output(command, text=True, cwd=tmp_path, env=plain)
    assert found.split() == ["PASSIVE", "False", "False", "False"]
