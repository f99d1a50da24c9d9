"""The passes that split one launch into several, or join several into one."""
