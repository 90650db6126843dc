"""The planner. But for `measure`, it is pure: sizes, resources and rates in, a `Plan` out."""
