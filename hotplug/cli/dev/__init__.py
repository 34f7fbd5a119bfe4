"""The process behind `hotplug dev`, which starts the program again when that is needed."""
