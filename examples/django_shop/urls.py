from django.contrib import admin
from django.urls import include, path

urlpatterns = [
    path("", include("examples.django_shop.orders.views")),
    path("admin/", admin.site.urls),
    path("sagas/", include("sagas.contrib.django.urls")),
]
