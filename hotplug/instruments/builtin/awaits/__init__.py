"""The profiler behind `hotplug profile --mode tasks`."""
