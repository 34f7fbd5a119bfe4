"""Web programs: middleware that pins each request, and the routes that plugins mount."""
