"""The system's C and C++ compilers."""

import shutil
import subprocess
from pathlib import Path

from tests.support.checks import need

LANGUAGES = {"c": ["cc", "-std=c99"], "c++": ["c++", "-std=c++11"]}
STRICT = ["-Wall", "-Wextra", "-pedantic", "-Wconversion", "-Wshadow", "-Werror"]


def compile_and_run(source, language="c"):
    """In the current folder. The program must compile without a warning."""
    command = [*LANGUAGES[language], *STRICT, "-x", language, "main.txt", "-o", "main", "-lm"]
    need(shutil.which(command[0]), command[0])
    Path("main.txt").write_text(source)
    built = subprocess.run(command, capture_output=True, text=True)
    assert (built.returncode, built.stderr) == (0, "")
    return subprocess.run(["./main"], capture_output=True, text=True, timeout=120)
