from datetime import timedelta

from sagas.core.errors import DefinitionError, SagaError

Duration = float | timedelta
LONGEST = timedelta(days=3650).total_seconds()


def seconds(
    name: str, duration: object, least: float = 0, error: type[SagaError] = DefinitionError
) -> float:
    value = duration.total_seconds() if isinstance(duration, timedelta) else duration
    if isinstance(value, bool) or not isinstance(value, int | float):
        raise error(f"{name} must be seconds or a timedelta, not {type(duration).__name__}")
    if not least <= value <= LONGEST:
        fits_a_float = isinstance(value, float) or abs(value) < 1e300
        shown = f", not {value:g}" if fits_a_float else ""
        raise error(f"{name} must be between {least:g} seconds and ten years{shown}")
    return float(value)
