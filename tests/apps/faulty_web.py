"""Each shop as a WSGI app in which a header makes the request fail just after `start()`."""

import os
import signal
from threading import local

from sagas import Saga
from sagas.runtime import relay
from sagas.runtime.broker import Broker

request = local()


def faulty(application):
    start, dying = Saga.start, []

    def start_then_fail(*arguments):
        run = start(*arguments)
        if request.fault == "rollback":
            raise RuntimeError("the view failed")
        if request.fault == "die":
            dying.append(run)
        return run

    def unless_dying(function):
        def call(*arguments):
            if dying:
                os.kill(os.getpid(), signal.SIGKILL)
            return function(*arguments)

        return call

    relay.LAST_LOOK = 60  # however slow the commit
    Saga.start = start_then_fail
    Broker.send = unless_dying(Broker.send)

    def serve(environ, start_response):
        request.fault = environ.get("HTTP_X_FAULT")
        return application(environ, start_response)

    return serve


def django():
    from examples.django_shop.wsgi import application

    return faulty(application)


def flask():
    from examples.flask_shop import create_app

    return faulty(create_app())
