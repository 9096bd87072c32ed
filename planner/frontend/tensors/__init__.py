"""Parameters, buffers and gradients, which behave as ever while workers hold their values."""
