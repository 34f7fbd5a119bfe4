import app

import hotplug

from ._factor import FACTOR


@hotplug.hookimpl
@hotplug.variants(step=[7])
def double(number, *, step):
    app.steps.append(step)
    return number * FACTOR
