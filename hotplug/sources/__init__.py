"""Where plugins come from: folders and installed packages, as immutable bytes.

Nothing here runs plugin code. One thread at a time uses these objects: the loader, or before it
starts, the thread that starts the host.
"""
