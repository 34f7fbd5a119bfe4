"""The host's end of the control socket, which answers commands."""
