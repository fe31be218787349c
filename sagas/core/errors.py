"""The errors that users catch."""


class SagaError(Exception):
    """Base of every error that this library raises on purpose."""


class DefinitionError(SagaError):
    """A saga or step is defined wrongly."""


class ConfigurationError(SagaError):
    """A setting is missing or wrong."""


class SchemaError(ConfigurationError):
    """The database's schema is missing, or belongs to another release."""


class InvalidInput(SagaError, ValueError):
    """A value was refused. The message names fields and never holds their values."""


class Conflict(SagaError):
    """The key already belongs to a run with other input."""


class NotFound(SagaError, LookupError):
    """There is no such run or result."""


class Refused(SagaError):
    """The run's current state does not allow this call."""
