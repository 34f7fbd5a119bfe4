"""The sampling profiler behind `hotplug profile`."""
