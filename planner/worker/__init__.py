"""All that runs in a worker's process. It must work on torch 2.1."""
