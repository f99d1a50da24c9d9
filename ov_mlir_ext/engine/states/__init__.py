"""The values of a stateful model's states on the device."""
