import os
import subprocess
import sys

import pgcidl


def test_inspect_does_not_load_pytorch(cohort):
    code = "import sys, pgcidl; pgcidl.inspect(sys.argv[1]); print('torch' in sys.modules)"
    found = subprocess.check_output([sys.executable, "-c", code, cohort.test_slides[0]], text=True)
    assert found.strip() == "False"


def test_feature_files_need_no_timm_and_idle_threads_sleep(cohort, tmp_path):
    pgcidl.extract(cohort.slides, tmp_path / "bags", encoder="tiny", device="cpu")
    code = """
import os, sys, pgcidl
print(os.environ["OMP_WAIT_POLICY"], "torch" in sys.modules)
pgcidl.train("bags", sys.argv[1], "run", epochs=1, device="cpu", workers=1)
pgcidl.predict("run", "bags/s17.h5", "out", device="cpu")
print("timm" in sys.modules)
"""
    plain = {name: value for name, value in os.environ.items() if name != "OMP_WAIT_POLICY"}
    command = [sys.executable, "-c", code, cohort.labels]
    found = subprocess.check_output(command, text=True, cwd=tmp_path, env=plain)
    assert found.split() == ["PASSIVE", "False", "False"]
