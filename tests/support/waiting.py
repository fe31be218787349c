import time


def until(condition, timeout=60):
    """Polls until the condition gives something true, and returns that."""
    give_up = time.monotonic() + timeout
    while not (value := condition()):
        if time.monotonic() > give_up:
            code = condition.__code__
            raise AssertionError(f"never came true: {code.co_filename}:{code.co_firstlineno}")
        time.sleep(0.02)
    return value
