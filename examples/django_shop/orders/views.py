import json
from uuid import UUID

from django.http import HttpRequest, JsonResponse
from django.shortcuts import get_object_or_404
from django.urls import path, reverse
from django.views.decorators.csrf import csrf_exempt
from django.views.decorators.http import require_GET, require_POST

import sagas
from examples.django_shop.orders.models import Order
from examples.django_shop.orders.sagas import order


@csrf_exempt  # it reads no cookie, and takes only JSON
@require_POST
def checkout(request: HttpRequest) -> JsonResponse:
    """The order's row and its run commit together, or neither does."""
    if request.content_type != "application/json":  # which another site's form cannot send
        return JsonResponse({"error": "send application/json"}, status=415)
    try:
        body = json.loads(request.body)
    except (ValueError, RecursionError):
        return JsonResponse({"error": "the body is not JSON"}, status=400)
    try:
        run = order.start(body)
    except sagas.InvalidInput as error:
        return JsonResponse({"error": str(error)}, status=400)
    except sagas.Conflict:
        return JsonResponse({"error": "this order_id belongs to another order"}, status=409)
    if run.created:  # not on a second click
        Order.objects.create(order_id=body["order_id"], run_id=run.id)
    url = reverse("status", args=[run.id])
    return JsonResponse({"status_url": url}, status=202, headers={"Location": url})


@require_GET
def status(request: HttpRequest, run_id: UUID) -> JsonResponse:
    placed = get_object_or_404(Order, run_id=run_id)
    return JsonResponse({"order_id": placed.order_id, "state": sagas.get(run_id).status().state})


@require_GET
def health(request: HttpRequest) -> JsonResponse:
    Order.objects.exists()
    return JsonResponse({"ok": True})


urlpatterns = [
    path("orders", checkout),
    path("orders/<uuid:run_id>", status, name="status"),
    path("health", health),
]
