import subprocess
import sys


def test_inspect_does_not_load_pytorch(cohort):
    code = "import sys, pgcidl; pgcidl.inspect(sys.argv[1]); print('torch' in sys.modules)"
    found = subprocess.check_output([sys.executable, "-c", code, cohort.test_slides[0]], text=True)
    assert found.strip() == "False"
