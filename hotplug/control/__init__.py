"""Operating a running program: the socket, its protocol and client, and worker processes."""
