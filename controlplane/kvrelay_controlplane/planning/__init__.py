"""Decides where a request runs. `planner.py` asks, and a strategy in `strategies/` chooses."""
