"""The learner, and the trainer that runs it for good."""
