"""One exception for each status of the C library."""


class Error(Exception):
    """A job failed. The message names the file, the tensor, the cause and what to do."""


class UsageError(Error, ValueError):
    """An option or argument is wrong, whatever the model."""


class InputError(Error):
    """A model, recipe or text is damaged or does not fit the request."""


class UnsupportedError(Error):
    """Sound input that bitmill or the target cannot handle."""


class InputOutputError(Error, OSError):
    """The system or the network refused a read or a write."""


class OutOfMemoryError(Error, MemoryError):
    """The job does not fit the memory cap, or the machine."""


class ResultWarning(UserWarning):
    """The result may not be what is wanted."""


UNSOUND = 7  # no failure: a check found a fault
BY_STATUS: dict[int, type[Error]] = {
    1: UsageError,
    2: InputError,
    3: UnsupportedError,
    4: InputOutputError,
    5: OutOfMemoryError,
}
