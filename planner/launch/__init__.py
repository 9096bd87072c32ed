"""`planner launch`: runs a script that never mentions planner, and parallelizes the model that it trains."""
