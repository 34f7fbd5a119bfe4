"""What the tests of health and metrics share."""

from prometheus_client.parser import text_string_to_metric_families

from support.operating import command

WAITS = """
import probe
from hotplug import hookimpl
@hookimpl
def greet(name):
    probe.note(name)
    probe.gate.wait()
"""


def kinds(health):
    return [(problem.kind, problem.plugin) for problem in health.problems]


def samples(text=None):
    """Each value, by the metric's name and its labels' values in the order of the labels' names."""
    families = text_string_to_metric_families(command("metrics").stdout if text is None else text)
    return {
        (sample.name, *(value for _, value in sorted(sample.labels.items()))): sample.value
        for family in families
        for sample in family.samples
    }
