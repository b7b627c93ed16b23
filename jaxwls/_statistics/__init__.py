"""From a solution to estimates, inference, influence and sandwiches."""
