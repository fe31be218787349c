"""The reference shop's settings. With nothing in the environment, it runs embedded."""

import os

broker_url = os.environ.get("CELERY_BROKER_URL")
saga_database_url = os.environ.get("SAGA_DATABASE_URL")
saga_secret_keys = os.environ.get("SAGA_SECRET_KEYS", "").replace(",", " ").split()
saga_service_keys = {
    "PaymentService": os.environ.get("SAGA_PAYMENT_KEYS", "").replace(",", " ").split()
}
saga_dashboard_token = os.environ.get("SAGA_DASHBOARD_TOKEN")
saga_lease = float(os.environ.get("SAGA_LEASE", 10))
saga_sweep_interval = float(os.environ.get("SAGA_SWEEP_INTERVAL", 1))
