"""The ways to list machines and to run `hotplug relay` on each."""
