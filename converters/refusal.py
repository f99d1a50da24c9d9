"""How a converter declines a node."""


class Refusal(Exception):  # noqa: N818  (it is an answer, not an error)
    """Why a node stays native. `explain` shows the message, which completes "… because"."""
