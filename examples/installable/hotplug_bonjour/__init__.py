"""While `make demo` runs: .venv/bin/pip install --editable examples/installable"""

from hotplug import hookimpl

from .phrases import GREETING


@hookimpl
def greet(name: str) -> str:
    return GREETING.format(name=name)
