from sagas import Context
from workers import notification
from workers.choreography.events import OrderFulfilled, order
from workers.providers import Busy, Declined


@order.subscribe(
    OrderFulfilled,
    queue="notifications",
    timeout=30,
    best_effort=True,
    idempotent=True,
    rejects=Declined,
    try_again=Busy,
)
def send_confirmation(ctx: Context, order_id: str, email: str) -> None:
    notification.send_confirmation(ctx, order_id, email)


order.on("manual_intervention", queue="notifications")(notification.page_on_call)
