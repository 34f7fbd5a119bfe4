import hotplug


@hotplug.hookimpl
def greet(name):
    return f"hello {name}"
