"""Too low to learn much. Make it 0.5 while the loop runs, and watch the loss fall."""

from hotplug import hookimpl


@hookimpl
def learning_rate(step):
    return 0.001
