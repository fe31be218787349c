"""The Django app. Add "sagas.contrib.django" to INSTALLED_APPS."""
