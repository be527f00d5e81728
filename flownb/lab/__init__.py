"""Experiments on a flow: playground, replay, what-if, crash test and explore."""
