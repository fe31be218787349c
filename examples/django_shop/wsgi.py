from django.apps import apps
from django.core.wsgi import get_wsgi_application
from werkzeug.middleware.shared_data import SharedDataMiddleware

# No web server stands in front of this shop, so it serves the admin's static files itself.
application = SharedDataMiddleware(
    get_wsgi_application(), [("/static", f"{app.path}/static") for app in apps.get_app_configs()]
)
