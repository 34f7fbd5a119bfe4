"""For WSGI programs: `app = hotplug.wsgi.Middleware(app)`."""

from hotplug.extensions.web.wsgi import Middleware

__all__ = ["Middleware"]
