"""What the tuning tests share: strategies that differ in their sleep, and sign their answers."""

import textwrap
import time

SLOW = 0.02


def strategy(label, before="", above="", params="items"):
    """A plugin whose `total` runs the statement `before`, and answers `(sum, label)`."""
    return (
        f"import time\nfrom hotplug import *\n{textwrap.dedent(above).strip()}\n"
        f"@hookimpl\ndef total({params}):\n    {before or 'pass'}\n"
        f"    return sum(items), {label}\n"
    )


def same_sum(expected, got):
    return expected[0] == got[0]


def declare_total(host, **options):
    @host.hookpoint(firstresult=True, **{"workload": len, "same": same_sum} | options)
    def total(items):
        time.sleep(SLOW)
        return sum(items), "reference"

    return total


def reasons(tuning):
    return {each.strategy: each.reason for each in tuning.dropped}
