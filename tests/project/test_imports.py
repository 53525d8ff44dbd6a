import subprocess
import sys

from support import importing


def test_importing_changes_no_global_setting():
    result = subprocess.run(
        [sys.executable, "-P", importing.__file__], capture_output=True, text=True
    )
    assert (result.returncode, result.stdout) == (0, ""), result.stderr
