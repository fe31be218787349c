from sagas import Saga
from sagas.runtime import in_place, tasks
from sagas.runtime.host import STAMP, Host
from tests.apps.orders import Order


class WorkerInProcess:
    """Works off a saga of four steps, whose statements and messages can then be counted.

    However slow the machine, no limit of time makes it pass work on.
    """

    def __init__(self, cluster, monkeypatch, idempotent=False, handler=lambda: None):
        self.cluster, self.statements, self.messages = cluster, [], []
        self.host = Host(cluster.folder / "host")
        self.saga = Saga("counted", input=Order, key="order_id")
        for name in "abcd":
            self.saga.step(name=name, idempotent=idempotent)(handler)
        tasks.register(cluster.engine)
        prepared = cluster.engine.store.database._prepared
        run = prepared.run
        monkeypatch.setattr(
            prepared, "run", lambda *given: self.statements.append(given) or run(*given)
        )
        monkeypatch.setattr("sagas.runtime.pace.Pace.note", lambda *_: None)
        for limit in (
            "runtime.batches.TOO_LONG",
            "runtime.turns.TOO_LONG",
            "runtime.turns.IN_PLACE_SECONDS",
            "runtime.execution.IN_PLACE_SECONDS",
            "store.commits.MAX_CLOCK_ERROR",
        ):
            monkeypatch.setattr(f"sagas.{limit}", 64)

    def work(self, most=100):
        with self.cluster.app.connection_for_read() as connection:
            queue = self.cluster.app.amqp.queues["celery"](connection.default_channel)
            while most and (message := queue.get(no_ack=True, accept=["json"])):
                self.messages.append(message)
                args, _, hidden = message.decode()
                request = {**message.headers, **hidden, STAMP: self.host}
                task = self.cluster.app.tasks[request["task"]]
                in_place.tracer(task)(request["id"], args, {}, request)
                most -= 1

    @property
    def of_runs(self):
        return [each for each in self.statements if "sagas_runs" in str(each[0])]
