from support.fleet import fleet  # noqa: F401
