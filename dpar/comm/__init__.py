"""The communicator, its back ends, and the machinery that keeps a job from hanging."""
