"""Takes a command to other machines, through `hotplug relay` over ssh, kubectl or Ray."""
