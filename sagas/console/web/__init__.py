"""The dashboard and the HTTP API, for any WSGI host. `site` takes each request."""
