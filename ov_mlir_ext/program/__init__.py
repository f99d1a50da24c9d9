"""The plain data that the compiler, the converters and the launchers share: types, sizes and compiled programs."""
