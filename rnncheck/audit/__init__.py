"""Running the matrix, and measuring and diagnosing each row."""
