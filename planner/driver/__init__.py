"""Commands the workers of a job, and brings them back after a fault. It knows programs, and no `nn.Module`."""
