"""The exceptions that the package raises."""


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


class RunError(InputError, RuntimeError):
    """An inference failed, which OpenVINO's users expect to be a RuntimeError."""
