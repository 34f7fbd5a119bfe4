"""For ASGI programs: `app = hotplug.asgi.Middleware(app)`."""

from hotplug.extensions.web.asgi import Middleware

__all__ = ["Middleware"]
