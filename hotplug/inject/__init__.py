"""`hotplug attach` and `detach`: a host for a process that was started without one."""
