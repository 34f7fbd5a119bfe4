"""Names what keeps a retired generation in use, such as a route that it registered."""
