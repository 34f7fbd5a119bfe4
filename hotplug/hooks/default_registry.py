"""The default host's hook points. This is imported on first use, as a registry needs much code."""

from hotplug.hooks.registry import Registry

REGISTRY = Registry()
