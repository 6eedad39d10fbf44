"""The learner, the weights that it yields, and measures of their quality."""
