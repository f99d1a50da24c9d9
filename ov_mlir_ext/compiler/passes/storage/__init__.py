"""The passes that choose each tensor's type and layout in memory."""
