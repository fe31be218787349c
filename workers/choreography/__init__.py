"""The shop as a flow. Each service imports `events` and no other service.

celery -A workers.choreography.events worker -I workers.choreography.payments -Q payments
"""
