"""The application. It starts runs, and passes on what customers and the provider send."""

import sagas
from tests.chaos import rpc
from tests.chaos.shop.app import SAGAS
from tests.chaos.shop.client import SETTINGS
from tests.chaos.shop.steps import Order


class Views:
    def handle(self, view, **arguments):
        try:
            getattr(self, view)(**arguments)
        except sagas.Refused:
            return "refused"
        except Exception as error:
            print(f"{view} failed: {error!r}", flush=True)
            return "failed"
        return "ok"

    def start(self, shape, inputs):
        if shape == "flows":
            for each in inputs:
                SAGAS[shape].emit(Order(**each))
        elif len(inputs) == 1:
            SAGAS[shape].start(inputs[0])
        else:
            SAGAS[shape].start_many(inputs)

    def approve(self, ref):
        SAGAS["signals"].get(ref).send("approve", True)

    def cancel(self, shape, ref):
        SAGAS[shape].get(ref).cancel()

    def webhook(self, key):
        sagas.reply(key, sagas.Done(None), id=key)


with rpc.Server(SETTINGS["web"], Views()) as server:
    print(f"{sagas.__file__} ready.", flush=True)
    server.serve_forever()
