"""Running a training script in a process of its own, and recording its RNNs."""
