"""Every error that the library raises. Each also derives from the built-in that fits it."""


class KVStoreError(Exception):
    """Base class of all kvstore errors."""


class InvalidArgumentError(KVStoreError, ValueError):
    """A value, shape, count or setting is wrong. Nothing has changed."""


class ArgumentTypeError(KVStoreError, TypeError, ValueError):
    """A key, array or dtype is of the wrong type. Nothing has changed."""


class UnknownKeyError(KVStoreError, KeyError):
    """The key was never initialised."""

    # KeyError would print the message in quotes.
    __str__ = Exception.__str__


class DuplicateKeyError(KVStoreError, ValueError):
    """The key is already initialised."""


class UnsupportedError(KVStoreError, NotImplementedError):
    """This kind of store cannot do what was asked."""


class UnavailableError(KVStoreError, RuntimeError):
    """A library or device that the store needs is missing."""


class StoreClosedError(KVStoreError, RuntimeError):
    """The store was closed, or belongs to the process that this one was forked from."""


class DeviceError(KVStoreError, RuntimeError):
    """CUDA or NCCL failed."""


class ServerError(KVStoreError, ConnectionError):
    """A server could not be started or reached, or was lost."""


class AuthenticationError(KVStoreError, PermissionError):
    """The token or certificate is missing or wrong."""


class PeerLostError(KVStoreError, ConnectionError):
    """Another worker died, or closed its store while this one still needed it."""


class WaitTimeoutError(KVStoreError, TimeoutError):
    """A wait reached the store's `timeout`."""


class LimitError(KVStoreError, ValueError):
    """A request is past a stated limit."""


class ProtocolError(KVStoreError, ConnectionError):
    """The other end sent something that the wire contract does not allow."""


class CheckpointError(KVStoreError, OSError):
    """A checkpoint cannot be written, or is damaged, incomplete or of a newer format."""


class CheckpointNotFoundError(CheckpointError, FileNotFoundError):
    """There is no checkpoint at the path."""


class RolledBackError(KVStoreError, RuntimeError):
    """A server restarted from a checkpoint, so the job is back at `step`.

    The store is connected again and usable: pull the weights and go on from that step.
    """

    def __init__(self, message: str, step: int = 0) -> None:
        super().__init__(message)
        self.step = step
