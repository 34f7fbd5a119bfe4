from hotplug import hookimpl


@hookimpl
def greet(name):
    return f"hello {name}"
