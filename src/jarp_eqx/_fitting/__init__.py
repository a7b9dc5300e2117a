"""Standard errors of a fit, from the derivatives at its optimum."""
