"""The planner and the routes that it chooses between."""
