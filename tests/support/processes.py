"""Runs code in a fresh Python process."""

import os
import subprocess
import sys
import textwrap


def start_python(code, **environment):
    """Returns a function that waits for the process and gives its output."""
    process = subprocess.Popen(
        [sys.executable, "-c", textwrap.dedent(code)],
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
        env={**os.environ, **environment},
    )

    def finish():
        try:
            output, errors = process.communicate(timeout=600)
        finally:
            process.kill()
        assert process.returncode == 0, errors
        return output

    return finish


def run_python(code, **environment):
    return start_python(code, **environment)()
