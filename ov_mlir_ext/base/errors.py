"""The exceptions that the package raises."""

import re


class MLIRError(Exception):
    """Base of every error from this package."""


class ConfigError(MLIRError, ValueError):
    """A variable, config key or argument has a value that we don't accept."""


class CompileError(MLIRError, ValueError):
    """MLIR text is damaged, or holds something that the compiler has no kernel for."""


class InputError(MLIRError, ValueError):
    """Tensors don't fit the function that they were given to."""


class DeviceError(MLIRError, RuntimeError):
    """There is no OpenCL device, or it can't build or hold what we need."""


class BuildError(DeviceError):
    """The driver can't build a kernel. The message has its log."""


class UnusableDeviceError(BuildError):
    """A device fails the self-check, so no kernel may run on it. The message gives the cause and the cure."""


class HarmfulModelError(DeviceError):
    """The model would fault the driver, with or without us."""


class RunError(InputError, RuntimeError):
    """An inference failed, which OpenVINO's users expect to be a RuntimeError."""


def gist(error: object) -> str:
    """One line of a long message: a build log's first error, or else the last line, where OpenVINO puts the cause.

    The message of an unforeseen exception, such as a KeyError, needs its type to make sense.
    """
    if isinstance(error, Exception) and not isinstance(error, MLIRError) and type(error) is not RuntimeError:
        return f"{type(error).__name__}: {gist(str(error))}"
    lines = [line.strip() for line in str(error).partition("\nAt:\n")[0].splitlines() if line.strip()] or [repr(error)]
    return next((found[0] for line in lines if (found := re.search(r"\berror: .*", line))), lines[-1])
