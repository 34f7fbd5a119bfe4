from hotplug import hookimpl

RATE = 0.10


@hookimpl(wrapper=True)
def price():
    return round((yield) * (1 - RATE), 2)
