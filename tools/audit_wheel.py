"""Fails unless auditwheel finds each wheel fit for the manylinux tag in its name."""

import json
import re
import subprocess
import sys


def glibc_and_machine(tag: str) -> tuple[int, str]:
    found = re.search(r"manylinux_2_(\d+)_(\w+)", tag)
    return (int(found[1]), found[2]) if found else (sys.maxsize, tag)


for wheel in sys.argv[1:]:
    command = [sys.executable, "-m", "auditwheel", "show", "--json", wheel]
    fits = json.loads(subprocess.check_output(command))["overall_tag"]
    (needed, machine), (promised, named) = map(glibc_and_machine, (fits, wheel))
    if needed > promised or machine != named:
        sys.exit(f"{wheel} is fit only for {fits}")
    print(f"{wheel} is fit for {fits}")
