import time


def until(condition, timeout=60):
    """Polls until the condition gives something true, and returns that."""
    began = time.monotonic()
    while not (value := condition()):
        if (waited := time.monotonic() - began) > timeout:
            code = condition.__code__
            raise AssertionError(f"never came true: {code.co_filename}:{code.co_firstlineno}")
        time.sleep(0.02 if waited < 1 else 0.05)
    return value
