"""Decides when a job gets another plan, and moves it there. Each reason is a class in `events`."""
