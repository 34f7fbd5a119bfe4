"""Plugins that come as entry points, and the installers that change them."""
