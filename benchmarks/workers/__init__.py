"""What runs in a contender's own process. Each module's `measure` takes and returns plain data."""
