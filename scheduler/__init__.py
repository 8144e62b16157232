"""Lifetimes, memory plans, task graphs and executors. Nothing here knows of neural networks."""
