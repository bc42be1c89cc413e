"""A program that runs beside a test."""

import subprocess
from contextlib import contextmanager, suppress

import psutil

from tests.support.programs import ROOT
from tests.support.server import kill_tree


@contextmanager
def running(command, log, **options):
    with log.open("w") as output:
        process = subprocess.Popen(command, stdout=output, stderr=output, cwd=ROOT, **options)
    try:
        yield process
    finally:
        if process.poll() is None:
            with suppress(psutil.NoSuchProcess):
                root = psutil.Process(process.pid)
                kill_tree([root, *root.children(recursive=True)])
        process.wait()
