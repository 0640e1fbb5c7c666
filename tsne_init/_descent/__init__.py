"""The gradient descent: its plan, schedule, compiled loop, stopping criterion and result."""
