"""All that runs in a worker's process. It must work on Python 3.8 and torch 2.1."""
