"""The instruments that come with hotplug, each in a module or folder of its own."""
