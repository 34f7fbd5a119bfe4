"""Fetches published plugins for the slow tests."""

import subprocess
import sys


def fetch(folder, *names):
    """Unpack these packages, without their dependencies, into a folder, and return that."""
    install = ["-m", "pip", "install", "--no-deps", "--no-compile", "--target", folder, *names]
    subprocess.run([sys.executable, *install], check=True, capture_output=True)
    return folder
